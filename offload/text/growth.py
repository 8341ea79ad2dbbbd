"""The operations that a template may use, and how large their results can get.

Whatever runs in one C call cannot be stopped halfway, so it is judged beforehand. Operations with
no estimate here grow their operands by a small factor at most, and are measured afterwards.
"""

import math
import re
import string
from collections.abc import Mapping, Sequence
from typing import Any

from offload.text.meter import MAX_INT_BITS, Meter, Overrun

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
            raise Overrun(f"uses a number of over {MAX_INT_BITS} bits")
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
        raise Overrun(f"passes {name} an argument of over {MAX_PATTERN_CHARS} characters")


def _formatted_chars(specs: Sequence[str], argument_chars: int) -> float:
    if any(character in spec for spec in specs for character in "*({"):  # a width from elsewhere
        return math.inf
    return len(specs) * argument_chars + sum(
        int(width) for spec in specs for width in re.findall(r"\d+", spec)
    )
