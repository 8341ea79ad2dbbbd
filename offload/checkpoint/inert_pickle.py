"""Reading a pickled state dict as plain data.

A pickle is a program for a stack machine. This interprets the part of it that `torch.save` emits, and
never imports or calls what the file names. A `pickle.Unpickler` with a restricted `find_class` would
not do: a few bytes can still make it allocate gigabytes of memo, or hash a nested key for ever.
"""

import io
import pickletools
from dataclasses import dataclass
from typing import Any

from offload.checkpoint.cursor import Cursor, is_count
from offload.checkpoint.safetensors_file import DTYPES
from offload.errors import ModelError
from offload.sizes import MIB, format_size
from offload.spec.tensors import Format

MAX_PICKLE_NBYTES = 2 * MIB  # a tensor takes under 200 bytes


@dataclass(frozen=True)
class Storage:
    key: str
    format: Format
    num_values: int


@dataclass(frozen=True)
class View:
    """A tensor as torch describes it. `start` and `strides` count values, not bytes."""

    storage: Storage
    start: int
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]


_STORAGE_TYPES = {
    "Float": "F32", "Half": "F16", "BFloat16": "BF16", "Double": "F64", "Bool": "BOOL",
    "Byte": "U8", "Char": "I8", "Short": "I16", "Int": "I32", "Long": "I64",
}  # fmt: skip
# What stands in for each name that a pickle may mention.
_STAND_INS: dict[str, str | Format] = {
    "collections.OrderedDict": "dict",
    "torch._utils._rebuild_tensor": "tensor",
    "torch._utils._rebuild_tensor_v2": "tensor",
    "torch._utils._rebuild_parameter": "parameter",
    **{f"torch.{name}Storage": DTYPES[dtype] for name, dtype in _STORAGE_TYPES.items()},
}
_LITERALS = {
    "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "NONE",
    "BINUNICODE", "SHORT_BINUNICODE", "BINSTRING", "SHORT_BINSTRING",
}  # fmt: skip


def load_pickle(cursor: Cursor) -> tuple[object, list[Storage]]:
    """The value of the pickle at the cursor, and the storages that it mentions. Stops just past it."""
    start = cursor.stream.tell()
    program = io.BytesIO(cursor.read(min(cursor.file_nbytes - start, MAX_PICKLE_NBYTES)))
    machine = _Machine(cursor)
    try:
        for opcode, argument, _ in pickletools.genops(program):
            machine.step(opcode.name, argument)
        [value] = machine.stack
    except (ValueError, LookupError):
        limit = format_size(MAX_PICKLE_NBYTES)
        raise cursor.damaged(f"its pickle is malformed, cut short or over the limit of {limit}") from None
    cursor.stream.seek(start + program.tell())
    return value, machine.storages


class _Machine:
    """Raises ValueError or LookupError on a malformed program. Only strings are ever hashed."""

    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        self.storages: list[Storage] = []

    def step(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case _ if opcode in _LITERALS:
                stack.append(argument)
            case "BINPUT" | "LONG_BINPUT":
                self.memo[argument] = stack[-1]
            case "MEMOIZE":
                self.memo[len(self.memo)] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self.memo[argument])
            case "MARK":
                self.marks.append(len(stack))
            case "NEWTRUE" | "NEWFALSE":
                stack.append(opcode == "NEWTRUE")
            case "EMPTY_TUPLE" | "EMPTY_LIST" | "EMPTY_DICT":
                stack.append({"EMPTY_TUPLE": (), "EMPTY_LIST": [], "EMPTY_DICT": {}}[opcode])
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop(int(opcode[-1]))))
            case "TUPLE":
                stack.append(tuple(self._pop_to_mark()))
            case "APPEND" | "APPENDS":
                items = self._pop(1) if opcode == "APPEND" else self._pop_to_mark()
                if not isinstance(stack[-1], list):
                    raise ValueError
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._pop(2) if opcode == "SETITEM" else self._pop_to_mark()
                for key, value in zip(items[::2], items[1::2], strict=True):
                    self._set_item(stack[-1], key, value)
            case "GLOBAL":
                stack.append(self._find_class(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(self._find_class(*self._pop(2)))
            case "REDUCE":
                stack.append(self._call(*self._pop(2)))
            case "BINPERSID":
                stack.append(self._storage(stack.pop()))
            case "BUILD":  # a state dict's attributes hold only the versions of its modules
                stack.pop()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise self._refusal(f"the pickle instruction {opcode}")

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Any]:
        return self._pop(len(self.stack) - self.marks.pop())

    def _set_item(self, target: object, key: object, value: object) -> None:
        if not isinstance(target, dict):
            raise ValueError
        if not isinstance(key, str):
            raise self._refusal("a dictionary whose keys are not names")
        if key in target:
            raise self.cursor.damaged(f"it lists {key!r:.200} twice")
        target[key] = value

    def _find_class(self, module: object, name: object) -> str | Format:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise ValueError
        if (qualified := f"{module}.{name}") not in _STAND_INS:
            raise self._refusal(f"{qualified!r:.200}")
        return _STAND_INS[qualified]

    def _call(self, stand_in: object, arguments: object) -> object:
        match stand_in, arguments:
            case "dict", ():
                return {}
            case "parameter", (View() as view, *_):
                return view
            case "tensor", (Storage(), _, _, _, _requires_grad, _hooks, flags, *_) if flags:
                raise self._refusal("a tensor with a pending negation or conjugation")
            case "tensor", (Storage() as storage, start, tuple(shape), tuple(strides), *_) if is_count(start):
                return View(storage, start, shape, strides)
        raise ValueError

    def _storage(self, persistent_id: object) -> Storage:
        match persistent_id:
            # The legacy format adds a field for views of storages, which torch no longer has.
            case ("storage", Format() as format, str(key), _, num_values) | (
                "storage",
                Format() as format,
                str(key),
                _,
                num_values,
                None,
            ) if is_count(num_values):
                self.storages.append(Storage(key, format, num_values))
                return self.storages[-1]
        raise ValueError

    def _refusal(self, what: str) -> ModelError:
        return ModelError(
            f"{self.cursor.path} holds {what}, but only plain weights are loaded from a pickle. "
            "Use a safetensors copy of the model."
        )
