"""A GPU, a bus and a drive in software, under the production pipeline.

Values are real, and are computed as the work is queued. What real hardware would get wrong only now and then
is caught every time: `timeline` checks order and keeps time, `tensors` checks devices, and `machine` stands
in for `torch.cuda`.
"""

from tests.simulator.machine import Simulator
from tests.simulator.timeline import Violation

__all__ = ["Simulator", "Violation"]
