"""The page's Markdown takes any text, drops no word, and can be parsed in steps as it grows."""

import json
import re

import pytest

from offload.entrypoints.protocols.errors import APIError
from offload.entrypoints.server.markdown import parse_blocks
from offload.entrypoints.server.transport import JsonResponse
from offload.sizes import MIB
from tests.fuzz.harness import fuzz

NUM_OPEN_BLOCKS = 2  # as in markdown.js
PIECES = [
    *("WORD", " WORD ", "\n", "\n", "\n\n") * 6,
    *' \t|*_`~[]()<>!#-=:\\"&\0\x0c\x85\xa0\u2028😀',
    *("\n- ", "\n1. ", "\n22) ", "\n> ", "\n    ", "\n  ", "\n```", "\n~~~", "\n# ", "\n---", "**", "~~"),
    *("\nWORD|WORD\n-|-\n", "\n|-|", "\n-|:-", "|WORD|WORD|", "\n> WORD|\n> -|\n> ", "\n- WORD|\n  -|\n  "),
    *("[WORD](", "![WORD](", ' "WORD")', "](WORD)", "]: ", "<http://a.b/", "%ED%A0%80", "&#xD800;"),
    *("<http://xn--ib9b>", "<a@xn--ib9b>", "<http://[>", "javascript:", "<b>"),
]


def random_text(rng, num_pieces):
    numbers = iter(range(10_000))
    return re.sub("WORD", lambda _: f"w{next(numbers)}w", "".join(rng.choices(PIECES, k=num_pieces)))


def parse(text):
    return json.loads(JsonResponse(parse_blocks(text)).body)


def test_no_word_is_dropped():
    def attempt(rng):
        text = random_text(rng, 60)
        shown = json.dumps(parse(text))
        assert [word for word in re.findall(r"w\d+w", text) if word not in shown] == [], text

    fuzz(attempt, 200)


def test_a_text_that_is_parsed_as_it_grows_ends_as_the_whole_text_does():
    def attempt(rng):
        text = random_text(rng, 30)
        settled = []
        start = 0
        for end in range(1, len(text) + 1):
            blocks = parse(text[start:end])
            shown = settled + blocks
            if len(blocks) > NUM_OPEN_BLOCKS:
                settled += blocks[:-NUM_OPEN_BLOCKS]
                lines = text[start:end].split("\n")[: blocks[-NUM_OPEN_BLOCKS]["line"]]
                start += len("\n".join(lines)) + 1
        assert [each | {"line": 0} for each in shown] == [each | {"line": 0} for each in parse(text)], text

    fuzz(attempt, 15)


@pytest.mark.full
def test_a_model_that_is_stuck_in_a_loop_is_parsed_or_refused_in_time():
    def attempt(rng):
        loop = random_text(rng, rng.randint(1, 4))
        num_loops = min(rng.choice([3000, 120_000]) // len(loop), 3900 // max(loop.count("\n"), 0.01))
        try:
            parse(random_text(rng, 3) + loop * int(num_loops) + random_text(rng, 3))
        except APIError as error:
            assert error.status == 413

    fuzz(attempt, 4, seconds=2, nbytes=32 * MIB)
