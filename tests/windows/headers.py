"""Checks the constants, structures and signatures of `offload/win32.py` against mingw's headers."""

import ctypes
import runpy
import subprocess

from tests.foreign import ROOT
from tests.windows.wine import COMPILER, require_tools


def assertions(names):
    """Yield expressions in C that hold if the module's names mean what they do in the headers."""
    for name, value in names.items():
        if name.startswith("_"):
            continue
        if isinstance(value, int):
            yield f"{name} == {value}u"
        elif isinstance(value, type) and issubclass(value, ctypes.Structure):
            yield f"sizeof({name}) == {ctypes.sizeof(value)}"
            for field, _ in value._fields_:
                yield f"offsetof({name}, {field}) == {getattr(value, field).offset}"
    for name, (result, *arguments) in names["_SIGNATURES"].items():
        # A call compiles only with the right number of arguments, and with pointers where they belong.
        samples = ", ".join(map(sample_of, arguments))
        yield f"sizeof({name}({samples})) == {ctypes.sizeof(result)}"


def sample_of(kind):
    return "(void *)8" if ctypes.sizeof(kind) == 8 else "1"


def main():
    require_tools()
    names = runpy.run_path(str(ROOT / "offload/win32.py"))
    checks = [f'_Static_assert({each}, "{each}");' for each in assertions(names)]
    source = "\n".join(["#include <stddef.h>", "#include <windows.h>", "#include <winioctl.h>", *checks])
    subprocess.run(
        [COMPILER, "-fsyntax-only", "-Werror", "-x", "c", "-"], input=source, text=True, check=True
    )
    print(f"{len(checks)} constants, layouts and signatures agree with Windows' headers.")


if __name__ == "__main__":
    main()
