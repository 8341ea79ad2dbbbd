"""The devices, files and queues of a runner, and a plan's memory on them."""

from collections.abc import Mapping
from dataclasses import dataclass

from offload.checkpoint.reader import Reader
from offload.layers.model import ModelSpec
from offload.memory.arena import Tiers
from offload.memory.context import DeviceContext, Staging, Uploads
from offload.memory.disk import Drive
from offload.memory.embeddings import vector_views
from offload.ops.device import Array, Device, FileSpan, Gpu, Storage, Tier
from offload.ops.kernels import Kernels
from offload.planner.plan import Plan
from offload.trace import Trace

GPU, CPU, DISK = Tier
Parts = Mapping[Tier, Mapping[str, Array]]  # of each arena, by their names in the ledger


@dataclass(frozen=True)
class Machine:
    """Everything that a runner touches."""

    cpu: Device
    gpu: Gpu | None
    kernels: Mapping[Tier, Kernels]
    reader: Reader
    spill_file: Storage
    # Apart, so that what this sweep needs now does not queue behind the next sweep's weights.
    reads: Drive
    spills: Drive
    fetches: Drive  # of experts
    trace: Trace

    @property
    def devices(self) -> dict[Tier, Device]:
        return {CPU: self.cpu, GPU: self.gpu} if self.gpu else {CPU: self.cpu}

    def open_tiers(self, plan: Plan, host: Parts | None) -> Tiers:
        """In new arenas, or in the part of a host's that is for its draft."""
        arenas: dict[Tier, Array] = {
            DISK: FileSpan(self.spill_file, 0, plan.arena_nbytes(DISK), "spill file")
        }
        for tier, device in self.devices.items():
            nbytes = plan.arena_nbytes(tier)
            arenas[tier] = host[tier]["draft"][:nbytes] if host else device.arena(nbytes)
        links = {(CPU, CPU): self.cpu.queue, (CPU, DISK): self.spills, (DISK, CPU): self.spills}
        if gpu := self.gpu:
            if not host:
                gpu.attach(arenas[CPU])
            links |= {(GPU, GPU): gpu.queue, (CPU, GPU): gpu.uploads, (GPU, CPU): gpu.downloads}
        return Tiers(arenas, links)

    def open_site(self, tier: Tier, spec: ModelSpec, arena: Array, parts: Parts) -> DeviceContext:
        device, kernels, own = self.devices[tier], self.kernels[tier], parts[tier]
        floats = {name: device.floats(part) for name, part in own.items()}
        indices, routes = (
            Uploads(device, parts[CPU][name], own[name]) if tier is GPU else Staging()
            for name in ("indices", "routes")
        )
        vectors = vector_views(spec, floats["vectors"])
        return DeviceContext(
            tier, device.queue, kernels, arena, device.floats, floats, vectors, indices, routes
        )
