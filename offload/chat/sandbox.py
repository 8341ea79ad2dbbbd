"""Jinja's sandbox, which keeps a template from Python's internals, with bounds on time and size.

Every loop, call, operator, filter and literal reports to a `Meter`. That needs no signals or second process,
so it works from any thread and on any system. Most operations are measured after they run. The few whose
result can be far larger than their operands are estimated first, since they cannot be stopped halfway.

Sizes are in characters. A container counts its items in full, shared or not, as printing it would. An object
such as a namespace may change, so its content is not part of its size. It is counted instead whenever a
filter or a format reads it.
"""

import functools
import math
import pprint
import re
import string
import sys
import time
from collections.abc import Callable, Generator, Iterator, Mapping, MappingView, Sequence, Sized
from contextvars import ContextVar
from types import MethodType, SimpleNamespace
from typing import Any, TypeVar, cast

from jinja2 import Template, nodes, pass_context
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Cycler, Namespace
from jinja2.visitor import NodeTransformer

from offload.errors import ModelError

MAX_RENDER_SECONDS = 5.0  # of this thread's processor time, so a busy machine does not count
# One value, the prompt included, may have BASE_VALUE_CHARS + INPUT_GROWTH x the input's size.
BASE_VALUE_CHARS = 1 << 18
INPUT_GROWTH = 4
MAX_LIVE_VALUES = 8  # all values alive at once, and all text written, in units of that limit
MAX_INT_BITS = 1024
MAX_PATTERN_CHARS = 256  # in an argument of an operation that costs its subject times its argument
_ITEM_CHARS = 32  # an item's cost beside its text
_OBJECT_CHARS = 1024  # the cost of a live namespace or lazy filter, which can form endless chains
_TRACKED_CHARS = 128  # smaller values cannot add up to much outside a container
_TAKE_PATTERNS = {
    *("lstrip", "rstrip", "strip", "trim", "rfind", "rindex", "rpartition", "rsplit"),
    *("groupby", "map", "max", "min", "sort", "unique"),
}
_CONTAINERS = (list, tuple, set, Mapping, MappingView)

T = TypeVar("T")
METER: "ContextVar[Meter]" = ContextVar("meter")


class TemplateLimitError(ModelError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"The chat template {what}, so it was stopped. Correct or replace it, or give a raw prompt."
        )


class Meter:
    """Counts the time and memory that one rendering uses."""

    def __init__(self, inputs: object) -> None:
        self._tracked: dict[int, tuple[Any, int, int]] = {}  # by id: value, size, and size without its items
        self._live_chars = self._written_chars = 0
        self._max_chars = BASE_VALUE_CHARS + INPUT_GROWTH * self.size(inputs)
        self._deadline = time.thread_time() + MAX_RENDER_SECONDS
        self._next_check = 0.0
        self._num_operations = 0  # the filters and formats that are running

    def tick(self) -> None:
        # The thread's clock costs a system call, and cannot run faster than the wall's.
        if (now := time.monotonic()) >= self._next_check:
            if (seconds_left := self._deadline - time.thread_time()) < 0:
                raise TemplateLimitError(f"ran for over {MAX_RENDER_SECONDS:g} s")
            self._next_check = now + seconds_left

    def check_size(self, num_chars: float) -> None:
        if num_chars > self._max_chars:
            raise TemplateLimitError(f"builds a value of over {self._max_chars} characters")

    def keep(self, value: T, known_size: int | None = None) -> T:
        """Count a value that the template has made, for as long as it lives."""
        self.tick()
        self.check_size(self.size(value, known_size))
        while self._live_chars > MAX_LIVE_VALUES * self._max_chars:
            if not self._forget_dead_values():
                raise TemplateLimitError(f"holds over {MAX_LIVE_VALUES * self._max_chars} characters at once")
        return value

    def write(self, value: T) -> T:
        """Count a piece of output, including the output that macros and blocks collect out of sight."""
        self._written_chars += self.size(self.keep(value))
        if self._written_chars > MAX_LIVE_VALUES * self._max_chars:
            raise TemplateLimitError(f"writes over {MAX_LIVE_VALUES * self._max_chars} characters")
        return value

    def run(self, operation: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Run a filter or a format, during which `read` counts."""
        self._num_operations += 1
        try:
            return operation(*args, **kwargs)
        finally:
            self._num_operations -= 1

    def read(self, owner: object, value: T) -> T:
        """Count an object's attribute as output, since the operation that reads it may keep a copy."""
        is_hidden = self._num_operations and not isinstance(owner, (str, *_CONTAINERS))
        return self.write(value) if is_hidden else value

    def size(self, value: object, known_size: int | None = None) -> int:
        if entry := self._tracked.get(id(value)):
            return entry[1]
        if isinstance(value, (str, bytes)):
            total = own = len(value)
        elif isinstance(value, int):
            _check_int_bits(value.bit_length())
            return value.bit_length() // 3
        elif value is None or isinstance(value, float):
            return 0
        elif isinstance(value, _CONTAINERS):
            items: Any = (*value, *value.values()) if isinstance(value, Mapping) else value
            own = _ITEM_CHARS * len(items)
            total = known_size or own + sum(map(self.size, items))
        elif isinstance(value, MethodType):  # it prints its object
            return self.size(value.__self__)
        else:
            total = _TRACKED_CHARS + (len(value.name or "") if isinstance(value, Macro) else 0)
            own = _OBJECT_CHARS + (known_size or 0)
        if total >= _TRACKED_CHARS:
            self._tracked[id(value)] = value, total, own
            self._live_chars += own
        return total

    def _forget_dead_values(self) -> bool:
        """Stop counting the values that only the meter still holds, and return whether there were any."""
        unshared = (object(),)
        num_before = len(self._tracked)
        for key in reversed(list(self._tracked)):  # a container comes before its items
            if sys.getrefcount(self._tracked[key][0]) <= sys.getrefcount(unshared[0]):
                self._live_chars -= self._tracked.pop(key)[2]
        return len(self._tracked) < num_before


class Sandbox(ImmutableSandboxedEnvironment):
    """Meters its templates. They must come from `compile_metered`, and render only while `METER` is set."""

    intercepted_binops = frozenset({"+", "-", "*", "/", "//", "%", "**"})

    def __init__(self, filters: dict[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(optimized=False, **options)  # the optimizer would compute constants unmetered
        self.filters = {name: _metered(name, function) for name, function in (self.filters | filters).items()}
        # No template can spell these names.
        self.filters["<keep>"] = pass_context(lambda _, value: METER.get().keep(value))
        self.filters["<write>"] = pass_context(lambda _, value: METER.get().write(value))
        # Jinja's versions of these use `%`, which on a string would be unmetered formatting.
        self.tests["divisibleby"] = lambda value, divisor: divmod(value, divisor)[1] == 0
        self.tests["even"] = lambda value: divmod(value, 2)[1] == 0
        self.tests["odd"] = lambda value: divmod(value, 2)[1] == 1
        self.globals["namespace"] = _Namespace
        del self.globals["lipsum"]

    def compile_metered(self, source: str) -> Template:
        return self.from_string(_Instrument().visit(self.parse(source)).set_environment(self))

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute in obj and not hasattr(dict, attribute):
            return obj[attribute]  # Jinja gets here too, but slowly, by way of an AttributeError
        return METER.get().read(obj, super().getattr(obj, attribute))

    def getitem(self, obj: Any, argument: Any) -> Any:
        meter = METER.get()
        meter.tick()  # filters loop over this and over call_test
        return meter.read(obj, super().getitem(obj, argument))

    def call_test(self, *args: Any, **kwargs: Any) -> Any:
        METER.get().tick()
        return super().call_test(*args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        meter = METER.get()
        match operator, left, right:
            case "+", list(), list():  # templates append in loops, so the sum is not measured again
                return meter.keep(left + right, meter.size(left) + meter.size(right))
            case ("*", Sized() as items, int(count)) | ("*", int(count), Sized() as items):
                meter.check_size(count * meter.size(items))
            case "**", int(), int():
                _check_int_bits((left.bit_length() - 1) * right)
            case "%", str() | bytes(), _:
                _check_operation(meter, "format", left, [right], {})
        return meter.keep(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        meter = METER.get()
        # Jinja adds the caller's variables to the keywords, but no callee sees them.
        keywords = {key: value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")}
        meter.keep((args, keywords))
        subject = getattr(function, "__self__", None)
        if isinstance(subject, (str, bytes, int)):
            if function.__name__ == "join" and args:  # its operands are those of the filter, swapped
                args = (list(args[0]), *args[1:])
                _check_operation(meter, "join", args[0], [subject], {})
            else:
                _check_operation(meter, function.__name__, subject, args, keywords)
        copied_size = meter.size((args, keywords)) if function in (_Namespace, Cycler) else None
        return meter.keep(super().call(context, function, *args, **kwargs), copied_size)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if (safe_format := super().wrap_str_format(value)) is None:
            return None

        def metered_format(*args: Any, **kwargs: Any) -> str:
            specs = [spec for _, _, spec, _ in string.Formatter().parse(value.__self__) if spec is not None]
            meter = METER.get()
            meter.check_size(_formatted_size(specs, meter.size((args, kwargs))))
            return meter.run(safe_format, *args, **kwargs)

        return metered_format


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # its content changes, so the meter cannot know its size


class _Instrument(NodeTransformer):
    """Adds calls to the meter where Jinja's sandbox has no hook."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        match node := super().generic_visit(node):
            case nodes.Output():
                node.nodes = [_filtered("<write>", child) for child in node.nodes]
            case nodes.For():
                _break_when_idle(node)
                node.body.insert(0, nodes.ExprStmt(_filtered("<keep>", nodes.Const(None))))  # checks the time
                node.test = node.test and _filtered("<keep>", node.test)
            case nodes.Concat():
                return _filtered("join", nodes.Tuple(node.nodes, "load", lineno=node.lineno))
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load") | nodes.Getitem(arg=nodes.Slice()):
                return _filtered("<keep>", node)
        return node


def _filtered(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _break_when_idle(loop: nodes.For) -> None:
    """Add a `break` where a flag turns the whole body off, after which nothing can turn it on.

    Gemma 4 scans the rest of the chat like that for each message, which takes seconds in a long one.
    """
    if loop.else_ or loop.recursive or len(loop.body) != 1 or not isinstance(body := loop.body[0], nodes.If):
        return
    match body.test.node if isinstance(body.test, nodes.Not) else body.test, loop.target:
        case nodes.Getattr(node=nodes.Name(name=owner)), nodes.Name(name=item) if owner not in (item, "loop"):
            if not body.body:
                body.body = [nodes.Break(lineno=body.lineno)]
            elif not body.elif_ and not body.else_:
                body.else_ = [nodes.Break(lineno=body.lineno)]


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    at = 1 if hasattr(function, "jinja_pass_arg") else 0  # some filters take a context before their subject

    @functools.wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        meter = METER.get()
        subject, *rest = args[at:]
        if name == "join" and not isinstance(subject, Sized):
            subject = list(subject)
        _check_operation(meter, name, subject, rest, kwargs)
        result = meter.run(function, *args[:at], subject, *rest, **kwargs)
        return meter.keep(_metered_items(meter, result) if isinstance(result, Generator) else result)

    return metered


def _metered_items(meter: Meter, items: Iterator[Any]) -> Iterator[Any]:
    num_chars = 0
    end = object()
    while (item := meter.run(next, items, end)) is not end:
        num_chars += meter.size(meter.keep(item))
        meter.check_size(num_chars)
        yield item


def _check_operation(
    meter: Meter, name: str, subject: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    """Refuse a filter or method before it runs, if its result could be too large."""
    meter.check_size(meter.size(subject))
    values = [*args, *kwargs.values()]
    width = max((abs(value) for value in values if isinstance(value, int)), default=0)
    longest = max(map(meter.size, values), default=0)
    match name:
        case "center" | "ljust" | "rjust" | "zfill" | "to_bytes":
            meter.check_size(width)
        case "batch" | "slice" | "round":
            meter.check_size(width * _ITEM_CHARS)
        case "indent":
            meter.check_size((len(subject.splitlines()) + 1) * max(width, longest))
        case "expandtabs":
            meter.check_size(_text(subject).count("\t") * width)
        case "join" | "urlize" | "wordwrap":
            meter.check_size(len(subject) * longest)
        case "replace":
            old, new, *_ = *args, *(kwargs[key] for key in ("old", "new") if key in kwargs)
            meter.check_size(_text(subject).count(_text(old)) * len(_text(new)))
        case "translate" if args and args[0]:
            table = args[0].values() if isinstance(args[0], Mapping) else args[0]
            meter.check_size(len(subject) * max(map(meter.size, table)))
        case "format":
            specs = re.findall(r"%(?:\([^()%]*\))?([^a-zA-Z%]*)", _text(subject))
            meter.check_size(_formatted_size(specs, meter.size(values)))
        case "pprint":  # its indentation is hard to predict, so it is first run without keeping the text
            pprint.pprint(subject, cast(Any, SimpleNamespace(write=meter.write)))
        case _ if name in _TAKE_PATTERNS and longest > MAX_PATTERN_CHARS:
            raise TemplateLimitError(f"passes {name} an argument of over {MAX_PATTERN_CHARS} characters")


def _check_int_bits(num_bits: int) -> None:
    if num_bits > MAX_INT_BITS:
        raise TemplateLimitError(f"uses a number of over {MAX_INT_BITS} bits")


def _formatted_size(specs: Sequence[str], argument_chars: int) -> float:
    """Return an upper bound on the text that fields with these format specs make."""
    if any(character in spec for spec in specs for character in "*({"):  # the width is not in the spec
        return math.inf
    widths = (int(width) for spec in specs for width in re.findall(r"\d+", spec))
    return len(specs) * argument_chars + sum(widths)


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)
