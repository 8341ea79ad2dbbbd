"""The native loop's calls of `nvcuda.dll`. Windows passes four arguments in registers, and Linux six."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from offload.backends.cpu import recording
from offload.backends.cpu.pool import ThreadPool
from offload.backends.cuda import driver as cuda

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="it loads a DLL")

CONTEXT, EVENT, STREAM = 0xC0000000C0, 0xE0000000E0, 0x5000000050
CALLS = [
    ("cuCtxSetCurrent", CONTEXT),
    ("cuMemcpyHtoDAsync_v2", 1 << 40, 2 << 40, 5 << 30, STREAM),
    ("cuLaunchKernel", 3 << 40, 1, 2, 3, 128, 5, 6, 99 << 10, STREAM, 4 << 40, 5 << 40),
    ("cuMemcpyDtoHAsync_v2", 6 << 40, 7 << 40, 6 << 30, STREAM),
    ("cuEventRecord", EVENT, STREAM),
    ("cuStreamWaitEvent", STREAM, EVENT, 7),
    ("cuStreamQuery", STREAM),
]


class NotedCall(ctypes.Structure):
    _fields_ = ("name", ctypes.c_char_p), ("count", ctypes.c_uint64), ("arguments", ctypes.c_uint64 * 11)


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """Return the folder of the stand-in. Under Wine, `wine.py` has built it."""
    if folder := os.environ.get("NVCUDA_FOLDER"):
        return folder
    if not shutil.which("gcc"):
        pytest.skip("building the stand-in needs mingw's gcc")
    folder = tmp_path_factory.mktemp("nvcuda")
    source = Path(__file__).with_name("nvcuda.c")
    subprocess.run(["gcc", "-O2", "-shared", "-o", folder / "nvcuda.dll", source], check=True)
    return str(folder)


@pytest.fixture
def driver(stand_in):
    with os.add_dll_directory(stand_in):  # which comes before System32, where a real driver is
        driver = cuda.Driver()
    take_calls()
    return driver


def take_calls():
    library = cuda.load_library()
    count = ctypes.c_uint64.in_dll(library, "num_calls")
    noted = (NotedCall * 64).in_dll(library, "calls")[: count.value]
    count.value = 0
    return [(call.name.decode(), *call.arguments[: call.count]) for call in noted]


def walk(driver, calls):
    """Record the calls and run them in the native loop. Return where it stopped, and its status."""

    class Recording(recording.Recording):
        def _action(self, instructions, arguments):
            return lambda _: recording.walker()(pool.control, instructions, arguments, 0, cuda.NOT_READY)

    pool = ThreadPool(1)
    program = Recording(pool)
    for name, *words in calls:
        kind = recording.POLL if name == "cuEventQuery" else recording.CALL
        program.add_call(driver.addresses[name], *words, kind=kind)
    (call,) = program.finish()
    return call.action(None)


def test_the_driver_is_found_by_name_and_its_handles_keep_64_bits(driver):
    assert (driver.version, driver.context, driver.event(0)) == (13000, CONTEXT, EVENT)
    driver.close()
    assert take_calls() == [("cuCtxSetCurrent", CONTEXT), ("cuEventCreate", 2), ("cuEventDestroy_v2", EVENT)]


def test_the_native_loop_passes_every_argument(driver):
    calls = [*CALLS, ("cuEventQuery", EVENT)]
    assert {name for name, *_ in calls} == driver.addresses.keys()
    assert walk(driver, calls) == (len(calls), 0)
    assert take_calls() == calls


def test_python_passes_every_argument(driver):
    assert not any(driver.functions[name](*words) for name, *words in CALLS)
    assert take_calls() == CALLS


def test_the_loop_stops_at_a_call_that_fails(driver):
    index, status = walk(driver, [CALLS[0], ("cuStreamQuery", 0), CALLS[1]])
    assert index == 1 and take_calls() == CALLS[:1]
    failure = driver.describe(driver.addresses["cuStreamQuery"], status)
    assert failure == "CUDA_ERROR_INVALID_HANDLE in cuStreamQuery"
