"""Parses Markdown into a tree for the page, within limits of size, time and memory.

The tree is data, not HTML. A node is a string, or an object with `tag` and `children`.
"""

import re
import time
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, table
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from offload.entrypoints.protocols.errors import APIError
from offload.sizes import MIB

Node = dict[str, Any]

MAX_LENGTH = 128 * 1024
MAX_LINES = 4000
MAX_TOKENS = 12_000
MAX_DEPTH = 40  # The parser silently drops what lies deeper than its own limit of 100.
MAX_CPU_S = 0.5
PEAK_NBYTES = 12 * MIB  # of parsing any text within those limits, with its tree and its JSON

_ROW_START = re.compile(r"^[^\S\x1c-\x1f\x85]*\|")  # To the parser, those controls are not spaces.
_CELL_BORDER = re.compile(r"(?<!\\)\|")
_TOKENS_PER_CELL = 3
_STEPS_PER_TOKEN = 4  # The search for a closing bracket remembers its steps. So many take a token's memory.


class _Budget:
    def __init__(self) -> None:
        self._deadline = time.thread_time() + MAX_CPU_S
        self._counts: dict[int, int] = {}  # The blocks have a list of tokens, and so has each block's text.
        self._num_tokens = 0

    def check(self, tokens: list[Token], depth: int, num_others: int = 0) -> None:
        count = len(tokens) + 1  # A list's last token is added after its last check.
        self._num_tokens += count - self._counts.get(id(tokens), 0)
        self._counts[id(tokens)] = count
        if self._num_tokens + num_others > MAX_TOKENS:
            raise _too_much(f"has over {MAX_TOKENS} parts")
        _check_depth(depth)
        if time.thread_time() > self._deadline:
            raise _too_much(f"takes over {MAX_CPU_S} s to parse")


def _guard_line(state: StateBlock, line: int, _end: int, _silent: bool) -> bool:
    """A rule that matches nothing. The parser tries it first for each block, and each row of a table."""
    num_cells = state.src.count("|", state.bMarks[line], state.eMarks[line])
    state.env["budget"].check(state.tokens, state.level, _TOKENS_PER_CELL * num_cells)
    return False


def _guard_text(state: StateInline, _silent: bool) -> bool:
    # Each character of a run of `*`, `_` or `~` becomes a token, all in one step.
    marker = state.src[state.pos]
    run = state.src[state.pos : state.pos + MAX_TOKENS + 1] if marker in "*_~" else ""
    run_length = len(run) - len(run.lstrip(marker))
    state.env["budget"].check(state.tokens, state.level, run_length + len(state.cache) // _STEPS_PER_TOKEN)
    return False


def _table_with_whole_rows(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    """Parse a table, but let a row's last cell take the cells beyond the header's, which GFM drops.

    Models often leave a `|` in code or in a formula unescaped.
    """
    start = len(state.tokens)
    if not table(state, line, end, silent):
        return False
    cells = [token for token in state.tokens[start:] if token.type == "inline"]
    rows = (row for _, row in groupby(cells, key=lambda cell: cell.map))
    next(rows, None)  # The header sets the number of cells, and a line of dashes follows it.
    for row_line, (*others, last) in enumerate(rows, line + 2):
        text = state.src[state.bMarks[row_line] : state.eMarks[row_line]]
        parts = _CELL_BORDER.split(_ROW_START.sub("", text))
        if not parts[-1].strip():
            parts.pop()
        last.content = "|".join(parts[len(others) :]).replace("\\|", "|").strip()
    return True


def _new_parser() -> MarkdownIt:
    # This preset has tables and strikethrough, and leaves HTML as text. Without references, a block does
    # not depend on later ones, and a list of sources such as `[1]: https://...` stays in sight.
    parser = MarkdownIt("js-default").disable("reference")
    # A URL is shown as it was written. Decoded punycode can pass for another host, or hold half a character.
    parser.normalizeLinkText = lambda link: link  # type: ignore[method-assign]
    parser.block.ruler.at("table", _table_with_whole_rows, {"alt": ["paragraph"]})
    parser.block.ruler.before("table", "guard", _guard_line, {"alt": ["paragraph", "blockquote", "list"]})
    parser.inline.ruler.before("text", "guard", _guard_text)
    return parser


_PARSER = _new_parser()


def parse_blocks(text: str) -> list[Node]:
    """Return the text's top-level blocks, each with the `line` on which it starts."""
    if len(text) > MAX_LENGTH or text.count("\n") + text.count("\r") > MAX_LINES:
        raise _too_much(f"has over {MAX_LENGTH} characters or {MAX_LINES} lines")
    tokens = _PARSER.parse(text, {"budget": _Budget()})
    lines = [token.map[0] for token in tokens if token.level == 0 and token.map]
    return [block | {"line": line} for block, line in zip(_tree(tokens, 0), lines, strict=True)]


def _tree(tokens: Sequence[Token], depth: int) -> list[Any]:
    open_lists: list[list[Any]] = [[]]
    for token in tokens:
        if token.hidden:  # The paragraphs of a tight list are not shown as paragraphs.
            continue
        if token.nesting < 0:
            open_lists.pop()
        elif token.type == "inline":
            open_lists[-1] += _tree(token.children or (), depth + len(open_lists))
        elif token.type in ("text", "text_special"):
            open_lists[-1] += [token.content] if token.content else []
        else:
            _check_depth(depth + len(open_lists))
            node = _node(token, depth + len(open_lists))
            open_lists[-1].append(node)
            if token.nesting > 0:
                open_lists.append(node["children"])
    return open_lists[0]


def _node(token: Token, depth: int) -> Node:
    attributes = token.attrs
    title = {"title": attributes["title"]} if "title" in attributes else {}
    match token.type:
        case "fence" | "code_block":
            return {"tag": "pre", "label": token.info.strip(), "children": [token.content.removesuffix("\n")]}
        case "code_inline":
            return {"tag": "code", "children": [token.content]}
        case "image":
            children = _tree(token.children or (), depth)
            return {"tag": "img", "url": attributes["src"], **title, "children": children}
        case "link_open":
            return {"tag": "a", "url": attributes["href"], **title, "children": []}
        case "list_item_open" if token.info:
            return {"tag": "li", "number": int(token.info), "children": []}
        case "th_open" | "td_open" if style := attributes.get("style"):
            return {"tag": token.tag, "align": str(style).removeprefix("text-align:"), "children": []}
    return {"tag": token.tag, "children": []}


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise _too_much(f"is nested over {MAX_DEPTH} deep")


def _too_much(problem: str) -> APIError:
    return APIError(413, f"The Markdown {problem}. Send less at a time.")
