"""A GPU, a bus and a drive in software, under the production pipeline.

Values are real, and are computed as the work is queued. What real hardware would get wrong only now and then
is caught every time: `timeline` checks order and keeps time, `tensors` checks devices, `machine` stands in
for `torch.cuda`, and `driver` for the functions that the native loop calls.

Order is checked with vector clocks over byte ranges. The GPU's tensors are a type of their own, which only a
copy may mix with the host's.
"""

from tests.simulator.driver import Recordable
from tests.simulator.machine import Simulator
from tests.simulator.timeline import Violation

__all__ = ["Recordable", "Simulator", "Violation"]
