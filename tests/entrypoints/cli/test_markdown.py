"""Streamed Markdown, as a terminal with a scrollback would show it."""

import io
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console

from offload.entrypoints.cli.markdown import MarkdownStream

SOURCE = """\
# Title

Some **bold `code`** and *slanted* words, in a paragraph that is longer than a row.

- An item that also needs more than one row to end
  1. Nested
> A quote

| Name | Size |
|---|--:|
| `a` | 1 |
| long name | 200 |

```python
# **not** a heading
```
---
<tags> [link](http://a.b) ![x](y) &amp;
2*3*4 a**2 __init__ *args \\(x\\) **open"""
SHOWN = """\
Title

Some bold code and slanted words, in a
paragraph that is longer than a row.

• An item that also needs more than one
  row to end
  1. Nested
│ A quote

Name        Size
────────────────
a              1
long name    200

─── python
# **not** a heading
───
───────────────────────────────────────
<tags> [link](http://a.b) ![x](y) &amp;
2*3*4 a**2 __init__ *args \\(x\\) **open
"""


def new_console(width=40, height=24):
    return Console(
        file=io.StringIO(),
        force_terminal=True,
        color_system="standard",
        no_color=False,
        width=width,
        height=height,
    )


def sent(pieces, **size):
    console = new_console(**size)
    stream = MarkdownStream(console)
    for piece in pieces:
        stream.write(piece)
    stream.close()
    return console.file.getvalue()


def screen(output, width=40, height=24):
    """Play the output. It may hold no other sequence, and never return to a row that scrolled or wrapped."""
    rows = [""]
    row = 0
    for part in re.findall(r"\x1b\[[\d;]*[mKA]|.", output, re.DOTALL):
        if part == "\n":
            row += 1
            rows += [""] * (row == len(rows))
        elif part == "\x1b[A":
            row -= 1
            assert row >= max(len(rows) - height, 0)
        elif part == "\x1b[2K":
            assert cell_len(rows[row]) < width
            rows[row] = ""
        elif len(part) == 1 and part != "\r":
            assert part.isprintable() or part == "\t"
            rows[row] += part
    assert not any(rows[row:])
    return "".join(f"{each.rstrip()}\n" for each in rows[:row])


@pytest.mark.parametrize("size", [1, 3, len(SOURCE)])
def test_the_screen_is_the_same_however_the_text_is_split(size):
    output = sent(SOURCE[start : start + size] for start in range(0, len(SOURCE), size))
    assert screen(output) == SHOWN
    assert "\x1b[1mbold \x1b[0m\x1b[1;36mcode\x1b[0m" in output and "\x1b[3mslanted\x1b[0m" in output


def test_text_shows_as_soon_as_it_comes():
    console = new_console()
    stream = MarkdownStream(console)
    for piece, shown in [("An **op", "An **op"), ("en**", "An open"), ("\n| a", "An open\n| a")]:
        stream.write(piece)
        assert screen(console.file.getvalue() + "\n") == shown + "\n"


def test_no_sequence_of_the_models_reaches_the_terminal():
    source = "\x1b]8;;http://a\x1b\\b\x9b2J &#27;[2J `\x1b[8m`\n```\n\x1b[H\r\x08"
    assert screen(sent(source)) == "␛]8;;http://a␛\\b�2J &#27;[2J ␛[8m\n───\n␛[H␈\n"


@pytest.mark.parametrize(
    "source",
    [
        "word **and** " * 400,
        "**" + "never closed " * 400,
        "```\n" + "x = 1; " * 700,
        "|a|b|\n|-|-|\n" + "|1|2|\n" * 300,
    ],
    ids=["paragraph", "open", "code", "table"],
)
def test_a_long_reply_is_whole_and_costs_a_bounded_amount_for_each_token(source):
    output = sent(re.findall(r".{1,4}", source, re.DOTALL), height=10)
    assert re.findall(r"\w", screen(output, height=10)) == re.findall(r"\w", source)
    assert len(output) < 40 * len(source)


_PIECES = [
    "a",
    "word ",
    "語",
    "7",
    "\n",
    "\n",
    " ",
    "\t",
    "| ",
    "|-|-|\n",
    "- ",
    "> ",
    "# ",
    "1. ",
    "<b>",
    "x" * 30,
]
_MARKS = ["*", "**", "`", "```", "~~", "_", "[", "](", "\\", "\x1b"]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(_PIECES + _MARKS), max_size=60), st.integers(12, 40), st.integers(6, 12))
def test_no_letter_is_lost_or_doubled(pieces, width, height):
    shown = screen(sent(pieces, width=width, height=height), width, height)
    letters = r"[^\W_]|[<\[\]]"
    assert sorted(re.findall(letters, shown)) == sorted(re.findall(letters, "".join(pieces)))
