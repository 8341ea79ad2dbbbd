"""`offload doctor`."""

import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import typer

from offload.entrypoints.cli import options
from offload.sizes import format_size

if TYPE_CHECKING:
    from offload.loader.doctor import DoctorReport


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

    settings = EngineConfig.from_keywords(
        dtype=dtype, compress_kv=compress_kv, threads=threads, device=device, offload_dir=offload_dir
    )
    from offload.loader.doctor import run_doctor

    with Terminal() as terminal:
        result = run_doctor(settings)
        report = _json_report(result, str(settings.spill_folder))
        terminal.write(json.dumps(report) if as_json else "\n".join(_text_report(report)))
    raise typer.Exit(1 if any(result.failed_kernels.values()) else 0)


def _json_report(result: "DoctorReport", folder: str) -> dict[str, Any]:
    hardware = result.hardware
    report: dict[str, Any] = {"disk": {"folder": folder, **hardware.disk._asdict()}, "gpu": None}
    for tier, rates in zip(result.names, filter(None, (hardware.cpu, hardware.gpu)), strict=True):
        report[tier] = {
            "name": result.names[tier],
            "budget_bytes": result.budget_nbytes[tier],
            "memory_bytes_per_s": rates.memory_bytes_per_s,
            "weights_per_s": {
                str(kind): {f"{count:g}": 1 / seconds for count, seconds in zip(*curve, strict=True)}
                for kind, curve in rates.matmuls.items()
            },
            "failed_kernels": result.failed_kernels[tier],
        }
    if hardware.gpu:
        report["gpu"]["bus_bytes_per_s"] = hardware.bus_bytes_per_s
    return report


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
        faults = [f"{kernel} kernel failed ({how})" for kernel, how in device["failed_kernels"].items()]
        yield f"Kernels  {'; '.join(faults) or 'all agree with the reference'}"
        yield "Billions of weights multiplied a second, by tokens at a time:"
        yield f"{'':9}" + "".join(f"{count:>9}" for count in next(iter(device["weights_per_s"].values())))
        for kind, rates in device["weights_per_s"].items():
            yield f"{kind:9}" + "".join(f"{rate / 1e9:9.2f}" for rate in rates.values())
