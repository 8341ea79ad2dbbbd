"""What `/status` says that the loaded model can do."""

import json

import pytest

from offload.entrypoints.server.status import status_report
from tests.entrypoints.server.in_process import small_runtime
from tests.reciter import save_reciter

TURNS = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}<|reply|>"
SWITCH = "{% if enable_thinking is false %}<think></think>{% endif %}"
LEVELS = "Effort: {{ reasoning_effort }}"


@pytest.mark.parametrize(
    ("template", "choices"),
    [
        (None, []),
        (TURNS + "<think>", []),
        (TURNS + SWITCH, ["off", "on"]),
        (LEVELS + TURNS + "<think>", ["low", "medium", "high"]),
        (LEVELS + TURNS + SWITCH, ["off", "on", "low", "medium", "high"]),
    ],
    ids=["no template", "always", "switch", "levels", "both"],
)
def test_the_status_offers_only_thinking_that_makes_a_difference(tmp_path, template, choices):
    (tmp_path / "generation_config.json").write_text(json.dumps({"temperature": 0.6}))
    with small_runtime(save_reciter(tmp_path, template)) as runtime:
        status = status_report(runtime, "reciter")
    assert (status["think_choices"], status["has_chat_template"]) == (choices, bool(template))
    assert (status["limit"], status["temperature"]) == ("cpu", 0.6)
