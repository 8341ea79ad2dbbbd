"""A kind of layer that the package has never seen is planned, streamed, compiled and replayed."""

from dataclasses import dataclass, replace

import pytest

from offload import LLM
from offload.layers.residual import Residual, ResidualBlock
from offload.memory.placement import Split
from offload.models import llama, registry
from offload.ops.linear import Activation, Linear
from tests import tiny
from tests.rig import assert_close, logits_of, open_runner


@dataclass(frozen=True)
class UnfusedShape:
    size: int

    def load(self, scope):
        hidden = scope.arch.hidden_size
        gate, up = (scope.linear(role, self.size, hidden) for role in ("gate", "up"))
        down = scope.linear("down", hidden, self.size)
        return UnfusedSwiGLU(f"layer {scope.layer} unfused", Residual.load(scope, "ffn"), gate, up, down)


@dataclass(frozen=True, eq=False)
class UnfusedSwiGLU(ResidualBlock):
    """Llama's MLP by other kernels than the built-in one, in scratch buffers that no other layer has."""

    gate: Linear
    up: Linear
    down: Linear

    def forward(self, build, hidden):
        for first, x in hidden.visit(build.device.tier):
            normed = self.residual.pre_norm(build, first, x)
            gate = build.linear(normed, (self.gate,), "unfused gate")
            up = build.linear(normed, (self.up,), "unfused up")
            build.kernels.multiply(up, gate)
            build.kernels.multiply(up, build.activate(gate, Activation.SIGMOID))
            self.residual.add_projection(build, first, x, up, self.down)


@pytest.fixture(autouse=True)
def unfused_family(monkeypatch):
    def family(config):
        arch = llama.llama(config)
        layers = (replace(layer, ffn=UnfusedShape(layer.ffn.size)) for layer in arch.layers)
        return replace(arch, layers=tuple(layers))

    monkeypatch.setitem(registry._HF_FAMILIES, "llama", family)


@pytest.mark.parametrize("resident", [1, 0])
def test_it_matches_transformers(tiny_model, resident):
    folder, model = tiny_model("llama")
    token_ids = tiny.random_ids(200)
    with open_runner(folder, weights=Split(0, resident)) as runner:
        assert any(isinstance(unit, UnfusedSwiGLU) for unit in runner.plan.spec.units)
        assert_close(logits_of(runner, token_ids), tiny.reference_logits(model, token_ids))


def test_the_loader_plans_and_warms_it_up(tiny_model):
    folder, model = tiny_model("llama")
    prompt = tiny.random_ids(40)
    with LLM(folder, dtype="float32") as llm:
        reply = llm.generate(prompt, max_tokens=8, temperature=0, ignore_eos=True).token_ids
    expected = tiny.reference_logits(model, [*prompt, *reply])[len(prompt) - 1 : -1].argmax(axis=1)
    assert list(reply) == expected.tolist()
