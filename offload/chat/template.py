"""Runs a chat template with the Jinja settings and functions that transformers gives it."""

import json
from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from offload import system
from offload.chat.sandbox import MAX_PATTERN_CHARS, METER, Meter, Sandbox, TemplateLimitError
from offload.errors import ModelError, OffloadError, UsageError

MAX_TEMPLATE_CHARS = 100_000  # the longest real ones have about 21,000
MAX_REASON_CHARS = 500


def render_template(source: str, variables: Mapping[str, Any]) -> str:
    """Render a template. Raise UsageError if it refuses its input, and ModelError if it is broken."""
    try:
        template = _compile(source)
        token = METER.set(Meter(dict(variables)))
        try:
            return _join(template.generate(variables))
        finally:
            METER.reset(token)
    except OffloadError:
        raise
    except RecursionError:
        raise TemplateLimitError("nests or calls itself too deeply") from None
    except Exception as error:  # a template can provoke any of Python's errors
        where = f" at line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
        raise ModelError(
            f"The chat template failed{where} ({type(error).__name__}: {str(error)[:MAX_REASON_CHARS]}). "
            "Correct or replace it, or give a raw prompt."
        ) from error


@lru_cache(maxsize=4)
def _compile(source: str) -> Template:
    if len(source) > MAX_TEMPLATE_CHARS:
        raise TemplateLimitError(f"is over {MAX_TEMPLATE_CHARS} characters long")
    sandbox = Sandbox(
        {"tojson": _to_json}, trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    sandbox.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    return sandbox.compile_metered(source)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        lineno = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=lineno)


def _join(chunks: Iterable[str]) -> str:
    meter = METER.get()
    kept = []
    num_chars = 0
    for chunk in chunks:
        num_chars += len(chunk)
        meter.check_size(num_chars)
        kept.append(chunk)
    return "".join(kept)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Stand in for Jinja's `tojson`, which escapes HTML and sorts keys. No model was trained on that."""
    if isinstance(indent, int):
        METER.get().check_size(indent)
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return _join(encoder.iterencode(value))


def _raise_exception(message: object) -> NoReturn:
    reason = str(message)[:MAX_REASON_CHARS].rstrip(". ")
    raise UsageError(
        f"The chat template refuses this chat: {reason}. Change the messages, or give a raw prompt."
    )


def _strftime_now(format: str) -> str:
    if len(format) > MAX_PATTERN_CHARS:
        raise TemplateLimitError(f"passes strftime_now an argument of over {MAX_PATTERN_CHARS} characters")
    return system.format_time(datetime.now(), format)
