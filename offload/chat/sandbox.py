"""Jinja's sandbox, which keeps a template from Python's internals, with bounds on time and size.

Every loop, call, operator, filter and literal reports to a meter. That needs no signals or second
process, so it works from any thread and on any system.
"""

import math
import re
import string
import sys
import time
from collections.abc import (
    Callable,
    Generator,
    ItemsView,
    Iterator,
    KeysView,
    Mapping,
    Sequence,
    Sized,
    ValuesView,
)
from contextvars import ContextVar
from typing import Any, TypeVar

from jinja2 import Template, nodes, pass_context
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Cycler, Namespace
from jinja2.visitor import NodeTransformer

from offload.errors import ModelError

# The time and memory that one rendering of a chat template may use.
#
# Sizes are in characters. A list or dict counts its items in full, shared or not, since that is what
# printing or comparing it costs.


MAX_RENDER_SECONDS = 5.0  # of this thread's processor time, so a busy machine does not count
# One value, the prompt included, may have BASE_VALUE_CHARS + INPUT_GROWTH x the input's size.
BASE_VALUE_CHARS = 1 << 18
INPUT_GROWTH = 4
MAX_LIVE_VALUES = 8  # all values alive at once, and all text written, in units of that limit
MAX_INT_BITS = 1024
ITEM_CHARS = 32  # an item's cost beside its text
OBJECT_CHARS = 1024  # what a namespace or a lazy filter costs; these can form endless chains
_TRACKED_CHARS = 128  # smaller values cannot add up to much outside a container
_CONTAINERS = (dict, list, tuple, set, ItemsView, KeysView, ValuesView)

T = TypeVar("T")


class TemplateLimitError(ModelError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"The chat template {what}, so it was stopped. Correct or replace it, or give a raw prompt."
        )


class Meter:
    def __init__(self, inputs: object) -> None:
        # By id: the value, its size, and the part of that which no other entry accounts for.
        self._tracked: dict[int, tuple[Any, int, int]] = {}
        self._live_chars = self._written_chars = 0
        self._max_chars = BASE_VALUE_CHARS + INPUT_GROWTH * self.size(inputs)
        self._deadline = time.thread_time() + MAX_RENDER_SECONDS
        self._next_check = 0.0

    def tick(self) -> None:
        # The thread's clock costs a system call, and cannot run faster than the wall's.
        if (now := time.monotonic()) >= self._next_check:
            if (seconds_left := self._deadline - time.thread_time()) < 0:
                raise TemplateLimitError(f"ran for over {MAX_RENDER_SECONDS:g} s")
            self._next_check = now + seconds_left

    def allow(self, num_chars: float) -> None:
        """Call before making a value that may be much larger than its operands."""
        if num_chars > self._max_chars:
            raise TemplateLimitError(f"builds a value of over {self._max_chars} characters")

    def keep(self, value: T) -> T:
        """Call on every value made."""
        self.tick()
        self.allow(self.size(value))
        while self._live_chars > MAX_LIVE_VALUES * self._max_chars:
            if not self._forget_dead():
                raise TemplateLimitError(f"holds over {MAX_LIVE_VALUES * self._max_chars} characters at once")
        return value

    def keep_joined(self, left: list[Any], right: list[Any]) -> list[Any]:
        """Templates build lists by repeated appending, so the sum is not measured anew."""
        joined, total = left + right, self.size(left) + self.size(right)
        if total >= _TRACKED_CHARS:
            entries = (self._tracked.get(id(part)) or (part, 0, self.size(part)) for part in (left, right))
            self._track(joined, total, sum(own for *_, own in entries))
        return self.keep(joined)

    def write(self, value: T) -> T:
        """Call on all output: macros and blocks collect theirs out of sight."""
        self._written_chars += self.size(self.keep(value))
        if self._written_chars > MAX_LIVE_VALUES * self._max_chars:
            raise TemplateLimitError(f"writes over {MAX_LIVE_VALUES * self._max_chars} characters")
        return value

    def size(self, value: object) -> int:
        if entry := self._tracked.get(id(value)):
            return entry[1]
        if isinstance(value, str):
            total = own = len(value)
        elif isinstance(value, int):
            if value.bit_length() > MAX_INT_BITS:
                raise TemplateLimitError(f"uses a number of over {MAX_INT_BITS} bits")
            return value.bit_length() // 3
        elif isinstance(value, _CONTAINERS):
            sizes = list(map(self.size, (*value, *value.values()) if isinstance(value, dict) else value))
            total = ITEM_CHARS * len(sizes) + sum(sizes)
            own = total - sum(size for size in sizes if size >= _TRACKED_CHARS)
        elif value is None or isinstance(value, float):
            return 0
        else:
            total, own = _TRACKED_CHARS, OBJECT_CHARS
        if total >= _TRACKED_CHARS:
            self._track(value, total, own)
        return total

    def _track(self, value: object, total: int, own: int) -> None:
        self._tracked[id(value)] = value, total, own
        self._live_chars += own

    def _forget_dead(self) -> bool:
        """Templates build prompts by repeated appending, so only what they still hold may count."""
        unshared, before = (object(),), len(self._tracked)
        for key in reversed(list(self._tracked)):  # a container before its items
            if sys.getrefcount(self._tracked[key][0]) <= sys.getrefcount(unshared[0]):
                self._live_chars -= self._tracked.pop(key)[2]
        return len(self._tracked) < before


# The operations that a template may use, and how large their results can get.
#
# Whatever runs in one C call cannot be stopped halfway, so it is judged beforehand. Operations with
# no estimate here grow their operands by a small factor at most, and are measured afterwards.


FILTERS = frozenset(
    """abs capitalize count d default dictsort e escape first float format indent int items join last
    length list lower map max min reject rejectattr replace reverse safe select selectattr sort string
    title tojson trim unique upper wordcount""".split()  # noqa: SIM905
)
METHODS = frozenset(
    """capitalize casefold copy count endswith find get index isalnum isalpha isascii isdigit islower
    isnumeric isspace isupper items join keys lower lstrip partition removeprefix removesuffix replace
    rfind rindex rpartition rsplit rstrip split splitlines startswith strip title upper
    values""".split()  # noqa: SIM905
)

# These take time or memory in proportion to their subject times their argument.
_QUADRATIC = frozenset(
    "lstrip map max min rfind rindex rpartition rsplit rstrip sort strip trim unique".split()  # noqa: SIM905
)
MAX_PATTERN_CHARS = 256


def check_operator(meter: Meter, operator: str, left: Any, right: Any) -> None:
    sizes = meter.size(left), meter.size(right)
    if operator == "*":
        for count, size in (right, sizes[0]), (left, sizes[1]):
            if isinstance(count, int) and not (isinstance(left, int) and isinstance(right, int)):
                meter.allow(count * size)
    elif operator == "**" and isinstance(left, int) and isinstance(right, int):
        if (left.bit_length() - 1) * right > MAX_INT_BITS:
            raise TemplateLimitError(f"uses a number of over {MAX_INT_BITS} bits")
    elif operator == "%" and isinstance(left, str):
        meter.allow(_formatted_chars(re.findall("%([^a-zA-Z%]*)", left), sizes[1]))


def check_str_format(meter: Meter, template: str, arguments: object) -> None:
    specs = [spec for _, _, spec, _ in string.Formatter().parse(template) if spec is not None]
    meter.allow(_formatted_chars(specs, meter.size(arguments)))


def check_filter(
    meter: Meter, name: str, subject: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    """Also for the methods of strings, which share the filters' names and arguments."""

    def argument(position: int, keyword: str, default: object) -> Any:
        return args[position] if position < len(args) else kwargs.get(keyword, default)

    meter.allow(meter.size(subject))
    if name == "replace":
        meter.allow(str(subject).count(str(argument(0, "old", ""))) * len(str(argument(1, "new", ""))))
    elif name == "join":
        meter.allow(len(subject) * len(str(argument(0, "d", ""))))
    elif name == "indent":
        width = argument(0, "width", 4)
        meter.allow((len(subject.splitlines()) + 1) * (len(width) if isinstance(width, str) else width))
    elif name == "format":
        check_operator(meter, "%", str(subject), kwargs or args)
    elif name in _QUADRATIC and any(meter.size(arg) > MAX_PATTERN_CHARS for arg in (*args, *kwargs.values())):
        raise TemplateLimitError(f"passes {name} an argument of over {MAX_PATTERN_CHARS} characters")


def _formatted_chars(specs: Sequence[str], argument_chars: int) -> float:
    if any(character in spec for spec in specs for character in "*({"):  # a width from elsewhere
        return math.inf
    return len(specs) * argument_chars + sum(
        int(width) for spec in specs for width in re.findall(r"\d+", spec)
    )


METER: ContextVar[Meter] = ContextVar("meter")
_JINJA_KEYWORDS = ("_loop_vars", "_block_vars")  # the caller's variables, which no callee sees


class Sandbox(ImmutableSandboxedEnvironment):
    """Templates come from `compile_metered`, and render only while `METER` is set."""

    intercepted_binops = frozenset({"+", "-", "*", "/", "//", "%", "**"})

    def __init__(self, filters: dict[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(optimized=False, **options)  # the optimizer would compute constants unmetered
        available = self.filters | filters
        self.filters = {name: _metered(name, available[name]) for name in FILTERS}
        # No template can spell these names.
        self.filters["<tick>"] = pass_context(lambda *_: METER.get().tick())
        self.filters["<keep>"] = pass_context(lambda _, value: METER.get().keep(value))
        self.filters["<write>"] = pass_context(lambda _, value: METER.get().write(value))
        # These take a remainder, which on a string would be unmetered formatting.
        self.tests["divisibleby"] = lambda value, divisor: divmod(value, divisor)[1] == 0
        self.tests["even"] = lambda value: divmod(value, 2)[1] == 0
        self.tests["odd"] = lambda value: divmod(value, 2)[1] == 1
        self.globals["namespace"] = _Namespace
        del self.globals["lipsum"]

    def compile_metered(self, source: str) -> Template:
        return self.from_string(_Instrument().visit(self.parse(source)).set_environment(self))

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        known = attr in METHODS or isinstance(obj, Namespace | LoopContext | Cycler)
        return known and super().is_safe_attribute(obj, attr, value)

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute in obj and not hasattr(dict, attribute):
            return obj[attribute]  # as Jinja would, but without raising an error on the way
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        METER.get().tick()  # filters loop over this and over call_test
        return super().getitem(obj, argument)

    def call_test(self, *args: Any, **kwargs: Any) -> Any:
        METER.get().tick()
        return super().call_test(*args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        meter = METER.get()
        if operator == "+" and type(left) is type(right) is list:
            return meter.keep_joined(left, right)
        check_operator(meter, operator, left, right)
        return meter.keep(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        meter = METER.get()
        keywords = {key: value for key, value in kwargs.items() if key not in _JINJA_KEYWORDS}
        meter.keep((args, keywords))
        if isinstance(subject := getattr(function, "__self__", None), str):
            if function.__name__ == "join" and args:
                args = (list(args[0]), *args[1:])
                check_filter(meter, "join", args[0], [subject], {})
            else:
                check_filter(meter, function.__name__, subject, args, keywords)
        return meter.keep(super().call(context, function, *args, **kwargs))

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if (safe_format := super().wrap_str_format(value)) is None:
            return None

        def metered_format(*args: Any, **kwargs: Any) -> str:
            check_str_format(METER.get(), value.__self__, (args, kwargs))
            return safe_format(*args, **kwargs)

        return metered_format


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # its content changes, so the meter cannot know its size


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    wanted = getattr(getattr(function, "jinja_pass_arg", None), "name", None)

    @pass_context  # which also keeps Jinja from calling it while compiling
    def metered(context: Context, subject: Any, /, *args: Any, **kwargs: Any) -> Any:
        meter = METER.get()
        if name == "join" and not isinstance(subject, Sized):
            subject = list(subject)
        check_filter(meter, name, subject, args, kwargs)
        first: dict[str, list[Any]] = {
            "context": [context],
            "eval_context": [context.eval_ctx],
            "environment": [context.environment],
        }
        result = function(*first.get(wanted or "", []), subject, *args, **kwargs)
        return meter.keep(_metered_items(meter, result) if isinstance(result, Generator) else result)

    return metered


def _metered_items(meter: Meter, items: Iterator[Any]) -> Iterator[Any]:
    num_chars = 0
    for item in items:
        num_chars += meter.size(meter.keep(item))
        meter.allow(num_chars)
        yield item


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _leave_when_idle(loop: nodes.For) -> None:
    """Adds a `break` where a flag turns the whole body off, after which nothing can turn it on.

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


class _Instrument(NodeTransformer):
    """Adds the meter where Jinja's sandbox has no hook."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        match node := super().generic_visit(node):
            case nodes.Output():
                node.nodes = [_through("<write>", child) for child in node.nodes]
            case nodes.For():
                _leave_when_idle(node)
                node.body.insert(0, nodes.ExprStmt(_through("<tick>", nodes.Const(None))))
                node.test = node.test and _through("<keep>", node.test)
            case nodes.Concat():
                return _through("join", nodes.Tuple(node.nodes, "load", lineno=node.lineno))
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load") | nodes.Getitem(arg=nodes.Slice()):
                return _through("<keep>", node)
        return node
