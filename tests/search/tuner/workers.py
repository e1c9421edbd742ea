"""Functions for workers on the mock driver. They open the GPU as the real ones do, and make up the times."""

from tcsched._runtime.gpu import open_device
from tcsched._search.pack.vendor import VENDOR_FORMAT
from tcsched._search.tuner.trial import Outcome


def timed_trial(kernel, final):
    open_device()
    return Outcome("ok", None, 1e-5, 0.01, 10)


def has_torch():
    """No reason why not."""


def vendor_row(workload, gpu):
    open_device()
    return {"format": VENDOR_FORMAT, "workload": str(workload), "gpu": gpu}
