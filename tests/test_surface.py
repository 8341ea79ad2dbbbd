"""What is public is kept for good, so a line of `fixtures/surface.txt` may only gain words."""

import dataclasses
import inspect
from pathlib import Path

import typer

import offload
from offload.api.options import Options
from offload.entrypoints.cli.commands import app
from offload.entrypoints.server.access import AccessControl
from offload.entrypoints.server.app import build_app
from offload.outputs import Stats, TokenLogprob, Usage
from tests.entrypoints.server.in_process import service_of, small_runtime

PINNED = Path(__file__).parent / "fixtures" / "surface.txt"


def python_names():
    for name in offload.__all__:
        kind = getattr(offload, name)
        if dataclasses.is_dataclass(kind):
            yield name, [field.name for field in dataclasses.fields(kind)]
        elif issubclass(kind, Exception):
            yield name, [base.__name__ for base in kind.__bases__]
        else:
            yield name, list(inspect.signature(kind).parameters)
            for member, value in vars(kind).items():
                if not member.startswith("_"):
                    parameters = inspect.signature(value).parameters if callable(value) else ()
                    yield f"{name}.{member}", list(parameters)[1:]
    yield from (
        (kind.__name__, list(kind.__annotations__)) for kind in (Usage, Stats, TokenLogprob)
    )  # in a reply
    yield "options", list(Options.__annotations__)


def commands(command, name="offload"):
    yield name, [spelling for parameter in command.params for spelling in parameter.opts]
    for own, each in getattr(command, "commands", {}).items():
        yield from commands(each, f"{name} {own}")


def routes(part):
    """Of an application, a router, or what wraps one."""
    if getattr(part, "methods", None):
        yield part.path, sorted(part.methods)
    elif hasattr(part, "routes"):
        for each in part.routes:
            yield from routes(each)
    else:
        yield from routes(
            next(vars(part)[name] for name in ("_app", "original_router") if name in vars(part))
        )


def surface(model):
    with small_runtime(model) as runtime:
        service = service_of(runtime, "tiny")
        served = list(routes(build_app(service, AccessControl.checked(None, [], []))))
        service.close()
    found = [*python_names(), *commands(typer.main.get_command(app)), *sorted(served)]
    return [" ".join([f"{name}:", *words]) for name, words in found]


def test_names_flags_and_routes_are_the_pinned_ones(llama_folder):
    assert surface(llama_folder) == PINNED.read_text().splitlines()
