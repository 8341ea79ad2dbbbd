"""Renders Markdown on a terminal as it streams.

A row is written for good as soon as no later text can change it. Only the few rows after those are drawn
again, so a token costs the same however long the reply is, and nothing that has scrolled away is needed.
Rich's own renderer cannot do that, and it also drops HTML and hides a link's address. Here links, tags,
entities and backslashes stay as the model wrote them.
"""

import re

from rich import box
from rich.cells import cell_len, chop_cells
from rich.console import Console, RenderableType
from rich.segment import Segments
from rich.table import Table
from rich.text import Text

from offload.entrypoints.cli.streams import escape_controls

_CODE_STYLE = "cyan"
_EMPHASIS_STYLES = {"*": "italic", "**": "bold", "***": "bold italic", "~~": "strike"}
_MAX_HELD_CHARS = 400  # Markup that is still open after this many is plain text.
_MAX_HELD_LINE_CHARS = 2000
_MAX_TABLE_ROWS = 250  # The rest of a longer table stays as it was written.
_MIN_COLUMN_CELLS = 8

# Underscores are left alone, and so are stars inside a word, as in __init__ and 2*3*4.
_OPENER = re.compile(r"`+|(?<![0-9A-Za-z*\\)\]/])\*+|~~+|~\Z")
_SPAN = re.compile(
    r"(?P<ticks>`+)(?!`)(?P<code>.+?)(?<!`)(?P=ticks)(?!`)"
    r"|(?P<mark>\*{1,3}|~~)(?![\s*~/.,])(?P<inner>.+?)(?<![\s*\\])(?P=mark)(?![0-9A-Za-z*])"
)
_ONLY_MARKS = re.compile(r"[\s#>*+_`~\d.)-]*")  # Such a start does not yet show what the line is.
_FENCE = re.compile(r" *(?P<marks>`{3,}|~{3,})(?P<language>[^`]*)")
_RULE = re.compile(r" {0,3}([-*_])(?: *\1){2,} *")
_LINE_START = re.compile(
    r"(?P<quotes>(?: {0,3}> )*)"
    r"(?: {0,3}(?P<hashes>#{1,6}) +(?=\S)|(?P<indent> *)(?:(?P<bullet>[-*+] )|(?P<number>\d{1,9}[.)] ))?)"
)
_TABLE_DIVIDER = re.compile(r" *\|(?: *:?-+:? *\|)+ *")
_CELL_BORDER = re.compile(r"(?<!\\)\|")


class MarkdownStream:
    """Renders one reply."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._screen = _Screen(console)
        self._held = ""  # the start of a line whose kind is not known yet, or a whole row of a table
        self._prose: _Prose | None = None
        self._fence = ""  # the marks that opened the block of code, inside one
        self._is_in_code_line = False
        self._table: list[str] = []  # Its lines are laid out together, once it ends.
        self._table_rows: list[Text] = []  # They are shown as they were written until then.

    def write(self, text: str) -> None:
        *lines, rest = escape_controls(text).split("\n")
        for line in lines:
            self._extend_line(line)
            self._end_line()
        self._extend_line(rest)
        if not self._is_in_code_line:
            self._screen.show(self._open_rows())

    def hide(self) -> None:
        """Make way for other output. The next `write` shows the open rows again, below it."""
        self._screen.clear()

    def close(self) -> None:
        if self._held or self._prose or self._is_in_code_line:
            self._end_line()
        self._end_table()
        self._screen.show([Text()])

    def _extend_line(self, text: str) -> None:
        if self._is_in_code_line:
            self._screen.append(Text.styled(text, _CODE_STYLE))
        elif self._prose:
            self._screen.commit(self._prose.extend(text))
        else:
            self._held += text
            if not self._must_hold():
                self._begin_line()

    def _must_hold(self) -> bool:
        held = self._held
        if len(held) > _MAX_HELD_LINE_CHARS:
            return False
        if self._fence:
            return bool(_ONLY_MARKS.fullmatch(held))
        return bool(_ONLY_MARKS.fullmatch(held) or _FENCE.fullmatch(held)) or self._holds_table_row()

    def _holds_table_row(self) -> bool:
        return not self._fence and self._held.lstrip().startswith("|")

    def _begin_line(self) -> None:
        held = self._held
        self._held = ""
        self._end_table()
        if self._fence:
            self._is_in_code_line = True
            self._screen.append(Text.styled(held, _CODE_STYLE))
            return
        start = _LINE_START.match(held.expandtabs(4))
        assert start
        self._prose = _Prose(start, self._screen)
        self._screen.commit(self._prose.extend(start.string[start.end() :]))

    def _end_line(self) -> None:
        if not (self._prose or self._is_in_code_line):
            if self._holds_table_row():
                self._add_table_row()
                return
            self._end_table()
            if rule := self._rule_for_held():
                self._held = ""
                self._screen.commit(_wrapped(Text.styled(rule, "dim"), self._screen.width))
                return
            self._begin_line()
        if self._prose:
            self._screen.commit(self._prose.open_rows())
        else:
            self._screen.end_appending()
        self._prose = None
        self._is_in_code_line = False

    def _rule_for_held(self) -> str:
        """Return the rule that stands for the held line, if any. A fence also opens or closes its block."""
        fence = _FENCE.fullmatch(self._held)
        if fence and not self._fence:
            self._fence = fence["marks"]
            return f"─── {fence['language'].strip()}"
        if fence and fence["marks"].startswith(self._fence) and not fence["language"].strip():
            self._fence = ""
            return "───"
        return "─" * self._screen.width if not self._fence and _RULE.fullmatch(self._held) else ""

    def _open_rows(self) -> list[Text]:
        return self._prose.open_rows() if self._prose else [*self._table_rows, *self._as_written(self._held)]

    def _as_written(self, line: str) -> list[Text]:
        return _wrapped(Text(line.expandtabs(4)), self._screen.width)

    def _add_table_row(self) -> None:
        self._table.append(self._held)
        self._table_rows += self._as_written(self._held)
        self._held = ""
        if len(self._table_rows) >= _MAX_TABLE_ROWS:
            self._end_table()

    def _end_table(self) -> None:
        width = self._screen.width
        rows = self._table_rows
        if table := _laid_out(self._table, width):
            lines = self._console.render_lines(table, self._console.options.update_width(width), pad=False)
            rows = [Text.assemble(*((part.text, part.style or "") for part in line)) for line in lines]
        self._screen.commit(rows)
        self._table = []
        self._table_rows = []


class _Prose:
    """One line of the source that is a heading, a list's item, a quote or a paragraph."""

    def __init__(self, start: re.Match[str], screen: "_Screen") -> None:
        self._screen = screen
        self._style = {0: "", 1: "bold underline"}.get(len(start["hashes"] or ""), "bold")
        quotes = "│ " * start["quotes"].count(">")
        marker = (start["indent"] or "") + ("• " if start["bullet"] else start["number"] or "")
        self._margin = quotes + " " * len(marker)  # of each row after the first
        if len(self._margin) > screen.width // 2:
            self._margin = ""
        self._settled = Text(quotes + marker)  # what is not committed yet, but whose style is known
        self._source = " "  # what follows that, after one character of context

    def extend(self, text: str) -> list[Text]:
        """Add more of the line, and return the rows that it completes."""
        self._source += text.replace("\t", "    ")
        styled, stop = _inline(self._source, 1, self._style, _MAX_HELD_CHARS)
        self._source = self._source[stop - 1 :]
        *rows, self._settled = _wrapped(self._settled + styled, self._screen.width, self._margin)
        return rows

    def open_rows(self) -> list[Text]:
        styled, _ = _inline(self._source, 1, self._style)
        return _wrapped(self._settled + styled, self._screen.width, self._margin)


def _inline(source: str, position: int = 0, style: str = "", max_held: int = 0) -> tuple[Text, int]:
    """Style the source from `position` on, and return where that stopped.

    It stops at markup in the last `max_held` characters that more text could still close or extend.
    """
    text = Text()
    while opener := _OPENER.search(source, position):
        text.append(source[position : opener.start()], style)
        span = _SPAN.match(source, opener.start(), opener.start() + 2 * _MAX_HELD_CHARS)
        if len(source) - opener.start() <= max_held and (not span or span.end() == len(source)):
            return text, opener.start()
        if not span:
            text.append(opener[0], style)
        elif span["code"]:
            text.append(span["code"], f"{style} {_CODE_STYLE}")
        else:
            text.append(_inline(span["inner"], 0, f"{style} {_EMPHASIS_STYLES[span['mark']]}")[0])
        position = (span or opener).end()
    return text.append(source[position:], style), len(source)


def _wrapped(text: Text, width: int, margin: str = "") -> list[Text]:
    """Break the text into rows, after a space where there is one."""
    rows = []
    while cell_len(text.plain) > width:
        num_fitting = max(len(chop_cells(text.plain[: 4 * width], width)[0]), len(margin) + 1)
        space = text.plain.rfind(" ", len(margin) + 1, num_fitting + 1)
        rows.append(text[: num_fitting if space < 0 else space])
        text = Text(margin) + text[num_fitting if space < 0 else space + 1 :]
    return [*rows, text]


def _laid_out(lines: list[str], width: int) -> RenderableType | None:
    """Return the lines as a table, or None if they are none or its columns would be too narrow."""
    if len(lines) < 2 or not _TABLE_DIVIDER.fullmatch(lines[1]):
        return None
    header, divider, *body = (
        _CELL_BORDER.split(line.expandtabs(4).strip().removesuffix("|"))[1:] for line in lines
    )
    if any(len(row) != len(header) for row in (divider, *body)) or len(header) * _MIN_COLUMN_CELLS > width:
        return None
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title, dashes in zip(header, divider, strict=True):
        is_right = dashes.strip().endswith(":") and not dashes.strip().startswith(":")
        table.add_column(_inline(title.strip())[0], justify="right" if is_right else "left", overflow="fold")
    for row in body:
        table.add_row(*(_inline(cell.strip())[0] for cell in row))
    return table


class _Screen:
    """The end of a terminal's output. The cursor rests after the last of the rows that may still change."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._size = console.size
        self._open = [""]  # those rows, with their escape sequences
        self._is_appending = False

    @property
    def width(self) -> int:
        return max(self._size.width - 1, _MIN_COLUMN_CELLS)  # Terminals differ on a row that is full.

    def commit(self, rows: list[Text]) -> None:
        """Put rows that will never change in place of the open ones."""
        if rows:
            self._replace([*rows, Text()])
            self._open = [""]

    def show(self, rows: list[Text]) -> None:
        """Replace the open rows. Only the last are shown, as a row that has scrolled away is out of reach."""
        self._replace(rows[-max(self._size.height - 1, 1) :])

    def _replace(self, rows: list[Text]) -> None:
        new = list(map(self._styled, rows))
        old = self._open
        out = ""
        if (size := self._console.size) != self._size:  # The terminal may have wrapped them anew.
            self._size = size
            out = "\n" if any(old) else ""
            old = [""]
        last = min(len(old), len(new)) - 1
        first = next((index for index in range(last) if old[index] != new[index]), last)
        rest = "\n".join(new[first:])
        if first == len(old) - 1 and new[first].startswith(old[first]):
            out += rest[len(old[first]) :]
        else:
            num_up = len(old) - 1 - first
            out += "\x1b[2K\x1b[A" * num_up + "\r\x1b[2K" + rest
        self._open = new
        self._write(out)

    def clear(self) -> None:
        if self._is_appending:
            self.end_appending()
        self.show([Text()])

    def append(self, text: Text) -> None:
        """Write code, which the terminal wraps itself, so that a long line is still one when it is copied."""
        if not self._is_appending:
            self.show([Text()])
            self._is_appending = True
        self._write(self._styled(text))

    def end_appending(self) -> None:
        self._is_appending = False
        self._write("\n")

    def _styled(self, text: Text) -> str:
        if not text.spans:
            return text.plain
        with self._console.capture() as capture:
            self._console.print(Segments(text.render(self._console)), end="", crop=False)
        return capture.get()

    def _write(self, text: str) -> None:
        if text:
            self._console.file.write(text)
            self._console.file.flush()
