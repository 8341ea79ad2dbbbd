"""Jinja's sandbox, which keeps a template from Python's internals, with bounds on time and size.

Every loop, call, operator, filter and literal reports to a meter. That needs no signals or second
process, so it works from any thread and on any system.
"""

from collections.abc import Callable, Generator, Iterator, Sized
from contextvars import ContextVar
from typing import Any

from jinja2 import Template, nodes, pass_context
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Cycler, Namespace
from jinja2.visitor import NodeTransformer

from offload.text import growth
from offload.text.meter import Meter

METER: ContextVar[Meter] = ContextVar("meter")
_JINJA_KEYWORDS = ("_loop_vars", "_block_vars")  # the caller's variables, which no callee sees


class Sandbox(ImmutableSandboxedEnvironment):
    """Templates come from `compile_metered`, and render only while `METER` is set."""

    intercepted_binops = frozenset({"+", "-", "*", "/", "//", "%", "**"})

    def __init__(self, filters: dict[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(optimized=False, **options)  # the optimizer would compute constants unmetered
        available = self.filters | filters
        self.filters = {name: _metered(name, available[name]) for name in growth.FILTERS}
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
        known = attr in growth.METHODS or isinstance(obj, Namespace | LoopContext | Cycler)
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
        growth.check_operator(meter, operator, left, right)
        return meter.keep(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        meter = METER.get()
        keywords = {key: value for key, value in kwargs.items() if key not in _JINJA_KEYWORDS}
        meter.keep((args, keywords))
        if isinstance(subject := getattr(function, "__self__", None), str):
            if function.__name__ == "join" and args:
                args = (list(args[0]), *args[1:])
                growth.check_filter(meter, "join", args[0], [subject], {})
            else:
                growth.check_filter(meter, function.__name__, subject, args, keywords)
        return meter.keep(super().call(context, function, *args, **kwargs))

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if (safe_format := super().wrap_str_format(value)) is None:
            return None

        def metered_format(*args: Any, **kwargs: Any) -> str:
            growth.check_str_format(METER.get(), value.__self__, (args, kwargs))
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
        growth.check_filter(meter, name, subject, args, kwargs)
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
