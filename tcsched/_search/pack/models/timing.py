"""The one way in which a whole model is timed, whoever runs it."""

import statistics

from tcsched._runtime.gpu import Device
from tcsched._runtime.timing import Call, time_in_a_row

_WARM_UP_CALLS, _TIMED_CALLS = 30, 100


def median_seconds(device: Device, call: Call) -> float:
    """Of calls that are enqueued back to back on the device's stream, with their tensors on the GPU."""
    samples, _ = time_in_a_row(device, call, _WARM_UP_CALLS + _TIMED_CALLS)
    return statistics.median(samples[_WARM_UP_CALLS:])
