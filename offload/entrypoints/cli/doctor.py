"""`offload doctor`: self-tests every kernel on this machine, and measures the machine anew."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import typer

from offload.entrypoints.cli import options
from offload.sizes import format_size

if TYPE_CHECKING:
    from offload.config import EngineConfig
    from offload.loader.devices import Devices, OpenGpu
    from offload.planner.hardware import DeviceRates


def doctor(
    dtype: options.Dtype = "auto",
    compress_kv: options.CompressKv = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    offload_dir: options.OffloadDir = None,
    as_json: options.Json = False,
) -> None:
    """Check the kernels and measure this machine. Later plans use the figures."""
    from offload.config import EngineConfig
    from offload.entrypoints.cli.terminal import Terminal

    config = EngineConfig.from_keywords(
        dtype=dtype, compress_kv=compress_kv, threads=threads, device=device, offload_dir=offload_dir
    )
    with Terminal() as terminal:
        report = _examine(config)
        terminal.write(json.dumps(report) if as_json else "\n".join(_text_report(report)))
    devices = filter(None, (report["cpu"], report["gpu"]))
    raise typer.Exit(1 if any(device["failed_kernels"] for device in devices) else 0)


def _examine(config: "EngineConfig") -> dict[str, Any]:
    from offload import system
    from offload.backends.cpu import jit
    from offload.backends.selftest.run import KernelNeeds, failed_kernels
    from offload.loader.calibration import Calibration
    from offload.loader.devices import Devices, has_torch
    from offload.trace import Trace

    with contextlib.ExitStack() as resources, jit.report_compilation():
        devices = Devices(config, Trace(), resources)
        needs = KernelNeeds.all(config.cache_format, config.cache_bits)
        failed = dict(failed_kernels(devices.cpu_kernels, needs, devices.cpu, None)) if has_torch() else None
        if gpu := devices.gpu:
            gpu.check(needs, devices.cpu)
            executor = _executor_report(gpu, devices)
        calibration = Calibration(devices, devices.ram_nbytes - system.resident_nbytes(), ignore_cache=True)
        disk = calibration.disk_of_folder(config.spill_folder, config.spill_nbytes)
        hardware = calibration.hardware(list(needs.kinds), disk)

        report: dict[str, Any] = {"disk": {"folder": str(config.spill_folder), **disk._asdict()}, "gpu": None}
        name = f"{system.processor_name()}, {devices.num_threads} threads, {devices.cpu_kernels.target.name}"
        report["cpu"] = _device_report(name, devices.ram_nbytes, hardware.cpu, failed)
        if gpu and hardware.gpu:
            name = f"{gpu.device.name}, {gpu.precision}"
            report["gpu"] = _device_report(name, gpu.budget().nbytes, hardware.gpu, gpu.fallbacks)
            report["gpu"]["bus_bytes_per_s"] = hardware.bus_bytes_per_s
            report["gpu"]["executor"] = executor
    return report


def _executor_report(gpu: "OpenGpu", devices: "Devices") -> dict[str, Any]:
    """Try the native loop anew, whatever was remembered of it, and time both executors."""
    from offload.backends.cuda.timing import HostTimer

    executor = gpu.executor
    verdict = executor.verdict
    last_failure = verdict.failure if verdict else None
    if verdict:
        verdict.forget()
    with contextlib.closing(executor), gpu.device.active():
        timer = HostTimer(gpu.device, gpu.kernels, devices.cpu)
        expected = timer.result(None)
        seconds = {"plain": timer.times(None)._asdict()}
        native = executor.native_loop(devices.cpu_kernels)
        if native and native.try_out(lambda: timer.result(native) == expected):
            seconds["native"] = timer.times(native)._asdict()
            native.verdict.forget()  # A model's first token is a better trial than this one.
    return {
        "name": "plain" if executor.problem else "native",
        "reason": executor.problem,
        "last_failure": last_failure,
        "versions": executor.versions,
        "seconds": seconds,
    }


def _device_report(
    name: str, nbytes: int, rates: "DeviceRates", failed: Mapping[str, str] | None
) -> dict[str, Any]:
    """`failed` is None if the kernels were not checked."""
    return {
        "name": name,
        "budget_bytes": nbytes,
        "memory_bytes_per_s": rates.memory_bytes_per_s,
        "weights_per_s": {
            str(kind): {f"{count:g}": 1 / seconds for count, seconds in zip(*curve, strict=True)}
            for kind, curve in rates.matmuls.items()
        },
        "failed_kernels": failed,
    }


def _text_report(report: Mapping[str, Any]) -> Iterator[str]:
    disk = report["disk"]
    yield f"Disk     {disk['bytes_per_s'] / 1e9:.1f} GB/s of direct reads, at {disk['folder']}"
    yield f"{'':9}{1 - disk['contention']:.0%} of reading overlaps work that keeps every thread on RAM"
    for name, memory in (("cpu", "RAM"), ("gpu", "VRAM")):
        yield ""
        device = report[name]
        if not device:
            yield "GPU      none in use"
            continue
        yield f"{name.upper():9}{device['name']}"
        rate = device["memory_bytes_per_s"] / 1e9
        budget = format_size(device["budget_bytes"])
        yield f"{memory:9}{budget} by default; a copy reads and writes {rate:.0f} GB/s"
        if "bus_bytes_per_s" in device:
            yield f"PCIe     {device['bus_bytes_per_s'] / 1e9:.1f} GB/s from pinned RAM"
        if "executor" in device:
            yield from _executor_lines(device["executor"])
        yield f"Kernels  {_kernels_verdict(device['failed_kernels'])}"
        yield "Billions of weights multiplied a second, by tokens at a time:"
        yield f"{'':9}" + "".join(f"{count:>9}" for count in next(iter(device["weights_per_s"].values())))
        for kind, rates in device["weights_per_s"].items():
            yield f"{kind:9}" + "".join(f"{rate / 1e9:9.2f}" for rate in rates.values())


def _kernels_verdict(failed: Mapping[str, str] | None) -> str:
    if failed is None:
        return "not checked, since the reference needs torch: pip install torch"
    faults = [f"{kernel} kernel failed ({how})" for kernel, how in failed.items()]
    return "; ".join(faults) or "all agree with the reference"


def _executor_lines(executor: Mapping[str, Any]) -> Iterator[str]:
    yield "Software " + ", ".join(f"{name} {version}" for name, version in executor["versions"].items())
    if executor["reason"]:
        yield f"Executor the plain launcher, in Python. The native loop is off: {executor['reason']}"
    else:
        yield "Executor the native loop"
    if executor["last_failure"]:
        yield f"{'':9}The native loop had failed before: {executor['last_failure']}"
    for name, times in executor["seconds"].items():
        launch, wait, step = (1e6 * seconds for seconds in times.values())
        yield f"{'':9}{name}: a launch {launch:.1f} us, a wait {wait:.1f} us, a step {step / 1e3:.2f} ms"
