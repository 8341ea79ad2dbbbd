"""What can be checked of ARM without an emulator. `emulated.py` runs the kernels."""

import ctypes
import json
import mmap
import subprocess
import sys
from types import SimpleNamespace

import numba
import pytest

from offload import system
from offload.backends.cpu import target


def instruction_counts(features, *cases):
    command = [sys.executable, "-m", "tests.arm.cross", features, *cases]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout).values()


def test_kernels_multiply_with_sdot_and_smmla_and_spill_nothing():
    gemv, gemm = instruction_counts("dotprod,i8mm", "IQ4_NL:1", "IQ4_NL:8")
    assert gemv["sdot"] == 2 * 4 * 256 // 16 and gemv["tbl"] == 4 * 256 // 16  # two tokens by four spans
    assert gemm["smmla"] == 4 * 8 * 32 // 32  # four tokens by eight rows, for one group
    assert gemv["spills"] == gemm["spills"] == 0


@pytest.mark.full
@pytest.mark.parametrize(("features", "expected"), [("dotprod", {"sdot"}), ("", {"smlal"})])
def test_kernels_hold_no_instruction_that_the_processor_lacks(features, expected):
    for counts in instruction_counts(features, "Q4_K:1", "Q4_K:8"):
        assert counts.keys() & {"smmla", "sdot", "smlal"} == expected


def pretend_macos(monkeypatch, settings):
    @ctypes.CFUNCTYPE(
        ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int32), ctypes.POINTER(ctypes.c_size_t),
        ctypes.c_void_p, ctypes.c_size_t,
    )  # fmt: skip
    def sysctlbyname(name, value, nbytes, new_value, new_nbytes):
        if name.decode() not in settings or nbytes[0] < 4 or new_value or new_nbytes:
            return -1
        value[0] = settings[name.decode()]
        return 0

    monkeypatch.setattr(system, "_PLATFORM", "darwin")
    monkeypatch.setattr(system, "_libc", lambda: SimpleNamespace(sysctlbyname=sysctlbyname))


def arm_target(monkeypatch, chosen=None):
    """Return the target's name where LLVM detects no feature, or is given the `chosen` ones."""
    monkeypatch.setattr(target, "IS_ARM", True)
    monkeypatch.setattr(target, "_llvm_flags", lambda: chosen.split(",") if chosen else [])
    monkeypatch.setattr(numba.config, "CPU_FEATURES", chosen)
    return target.target.__wrapped__().name


def test_a_macs_target_comes_from_sysctl_unless_the_user_chooses(monkeypatch):
    settings = {"hw.optional.arm.FEAT_DotProd": 1, "hw.optional.arm.FEAT_I8MM": 0}  # an M1
    pretend_macos(monkeypatch, settings)
    assert arm_target(monkeypatch) == "neon-dotprod"
    settings["hw.optional.arm.FEAT_I8MM"] = 1
    assert arm_target(monkeypatch) == "neon-i8mm"
    assert arm_target(monkeypatch, "+dotprod") == "neon-dotprod"
    assert arm_target(monkeypatch, "") == "neon"
    settings.clear()
    assert arm_target(monkeypatch) == "neon"


def test_only_a_macs_performance_cores_are_used(monkeypatch):
    all_cores = system.usable_cores()
    settings = {"hw.perflevel0.physicalcpu": 6, "hw.perflevel1.physicalcpu": 2}
    pretend_macos(monkeypatch, settings)
    assert system.usable_cores() == 6
    settings.clear()  # as before macOS 12
    assert system.usable_cores() == all_cores


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has transparent huge pages")
@pytest.mark.parametrize(("page_nbytes", "is_huge"), [(4096, True), (16384, False), (65536, False)])
def test_huge_pages_are_used_only_if_they_have_2_mib(monkeypatch, page_nbytes, is_huge):
    advice = []
    monkeypatch.setattr(system, "PAGE_NBYTES", page_nbytes)
    monkeypatch.setattr(mmap, "mmap", lambda *_, **__: SimpleNamespace(madvise=advice.append))
    system.map_memory(1 << 30)
    assert (mmap.MADV_HUGEPAGE in advice, mmap.MADV_NOHUGEPAGE in advice) == (is_huge, not is_huge)
