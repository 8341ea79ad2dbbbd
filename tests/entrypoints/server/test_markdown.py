"""The route that parses Markdown for the page."""

import tracemalloc
from types import SimpleNamespace

import pytest

from offload.entrypoints.protocols.errors import APIError
from offload.entrypoints.server import markdown, page_routes
from offload.entrypoints.server.service import Exchange
from offload.entrypoints.server.transport import JsonResponse
from tests.entrypoints.server.in_process import CHAT, HELLO
from tests.entrypoints.server.processes import wait_until
from tests.sampling import sampled

LENGTH, LINES = markdown.MAX_LENGTH, markdown.MAX_LINES
COSTLY = {
    "emphasis": "*a*" * (LENGTH // 3),
    "most emphasis": "*a* " * 2900,
    "run": "*" * (LENGTH - 1) + "a",
    "lists": "- - - - - - - - a\n" * LINES,
    "empty cells": "|a" * 300 + "\n" + "|-" * 300 + "\n" + "a\n" * 3000,
    "wide table": "a\n" + "|a" * 30_000 + "\n" + "|-" * 30_000,
    "code spans": "`a` " * 5900,
    "links": "[a](b) " * 2900,
    "images": "![" + "![a](b)" * 18_000 + "](c)",
    "open bracket": "[" + "!" * (LENGTH - 1),
    "escapes": "\\*" * (LENGTH // 2),
    "wide url": "[a](" + "😀" * 30_000 + ")",
}


def node(tag, *children, **fields):
    return {"tag": tag, "children": list(children), **fields}


def test_blocks_come_with_their_lines_and_html_stays_text(local):
    text = "# T\n\n- <b>a</b> \\* &lt;\n- ![*i*](u)\n\n[1]: http://a.b\n\n```py x\n<\n```"
    items = node("li", "<b>a</b> * <"), node("li", node("img", node("em", "i"), url="u"))
    assert local.post("/markdown", {"text": text})[2]["blocks"] == [
        node("h1", "T", line=0),
        node("ul", *items, line=2),
        node("p", "[1]: http://a.b", line=5),
        node("pre", "<", label="py x", line=7),
    ]
    assert [local.post("/markdown", body)[0] for body in ({}, {"text": 1}, "[")] == [400] * 3


def test_a_url_is_shown_as_it_was_written(local):
    url = "http://xn--ib9b/%41"
    (block,) = local.post("/markdown", {"text": f"<{url}>"})[2]["blocks"]
    assert block["children"] == [node("a", url, url=url)]


@pytest.mark.parametrize("margin", ["", "> ", "  "])
def test_a_row_with_too_many_cells_keeps_them_in_its_last(margin):
    lines = ["| Type | Example |", "|-|-|", r"| a\|b | `int | None` |", "x | P(A|B) | y\\|", "| short |"]
    (block,) = markdown.parse_blocks("".join(f"{margin}{line}\n" for line in lines))
    table = block["children"][0] if margin == "> " else block
    assert table["children"][1]["children"] == [
        node("tr", node("td", "a|b"), node("td", node("code", "int | None"))),
        node("tr", node("td", "x"), node("td", "P(A|B) | y|")),
        node("tr", node("td", "short"), node("td")),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a" * (LENGTH + 1), "characters"),
        ("\r" * (LINES + 1), "lines"),
        (">" * 200 + "lost", "nested"),
        ("*" * 200 + "a" + "*" * 200, "nested"),
        (COSTLY["empty cells"], "parts"),
    ],
    ids=["long", "lines", "quotes", "emphasis", "cells"],
)
def test_too_much_is_refused_by_name(local, monkeypatch, text, cause):
    monkeypatch.setattr(markdown, "MAX_CPU_S", 600)
    status, _, answer = local.post("/markdown", {"text": text})
    assert status == 413 and cause in answer["error"]["message"]


def test_a_parse_ends_when_its_time_is_up(monkeypatch):
    ticks = iter(range(10_000))
    monkeypatch.setattr(markdown, "time", SimpleNamespace(thread_time=lambda: next(ticks) / 100))
    with pytest.raises(APIError, match="to parse"):
        markdown.parse_blocks("[a](" * 10_000)
    assert next(ticks) < 60


@pytest.mark.parametrize("name", sampled(list(COSTLY), "wide table", "run"))
def test_no_text_takes_more_memory_than_is_reserved(monkeypatch, name):
    monkeypatch.setattr(markdown, "MAX_CPU_S", 600)
    tracemalloc.start()
    try:
        JsonResponse(markdown.parse_blocks(COSTLY[name]))
    except APIError as error:
        assert error.status == 413
    finally:
        _, peak_nbytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak_nbytes < markdown.PEAK_NBYTES


def test_parsing_rests_only_while_a_reply_is_under_way(local, monkeypatch):
    ticks = iter(range(100))
    clock = SimpleNamespace(thread_time=lambda: next(ticks), monotonic=lambda: 1000)
    monkeypatch.setattr(page_routes, "time", clock)
    rests = []

    async def rest(_, seconds):
        rests.append(seconds)

    monkeypatch.setattr(Exchange, "pause", rest)
    assert local.post("/markdown", {"text": "a"})[0] == 200 and rests == [0]
    released = local.block_sweeps()
    with local.send_unread(CHAT, {"messages": HELLO}):
        wait_until(lambda: local.service.num_requests)
        assert local.post("/markdown", {"text": "a"})[0] == 200
        released.set()
    assert rests == [0, 15]  # A second of parsing costs 20, of which 5 had been saved up.
