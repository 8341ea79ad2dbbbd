"""`offload`, but its first argument names a signal that it gets, and where: `SIGTERM module:function [N]`.

That is at the function's Nth call. With no function, it is as the module is imported.
"""

import inspect
import itertools
import pkgutil
import signal
import sys

from offload.entrypoints.cli import signals
from offload.entrypoints.cli.main import main


def before_call(place, count, action):
    owner, _, name = place.replace(":", ":.").rpartition(".")
    owner, calls = pkgutil.resolve_name(owner.replace(":.", ":")), itertools.count(1)
    original = inspect.getattr_static(owner, name)
    call = getattr(original, "__func__", original)

    def preceded(*arguments, **options):
        if next(calls) == count:
            action()
        return call(*arguments, **options)

    setattr(owner, name, classmethod(preceded) if isinstance(original, classmethod) else preceded)


def before_import(module, action):
    sys.addaudithook(lambda event, details: event == "import" and details[0] == module and action())


def arrange(name, place, count="1"):
    def send():
        signal.raise_signal(getattr(signal, name))

    before_call(place, int(count), send) if ":" in place else before_import(place, send)


if __name__ == "__main__":
    signals.UNWIND_TIMEOUT_S = 1000  # so that only unwinding can end it
    if fault := sys.argv.pop(1):
        arrange(*fault.split())
    if sys.argv[1] == "doctor":  # without the minutes that every kernel takes
        from offload.backends.selftest import run
        from offload.backends.selftest.run import KernelNeeds
        from offload.loader import calibration

        needs = KernelNeeds.all
        KernelNeeds.all = lambda *given: type("Few", (), {"kinds": list(needs(*given).kinds)[:1]})
        run.failed_kernels = lambda *_: ()
        calibration._OWN_FILE_NBYTES = calibration._MIN_FILE_NBYTES
    main()
