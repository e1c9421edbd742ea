"""PyTorch's OpInfo samples: none is wrong, none fails after import, and nearly all are right."""

import functools
from collections import Counter

import numpy as np
import pytest

from tests.compiler.frontend.support import normal

pytest.importorskip("torch")
pytest.importorskip("expecttest")  # OpInfo imports it

from tcsched._compiler.frontend.torch.call import CONVERTERS
from tcsched._compiler.frontend.torch.converters import layers  # noqa: F401 (fills CONVERTERS)

pytestmark = pytest.mark.conformance

# As docs/importing.md gives them: operators, samples, and those of the samples that are right.
COUNTS = {"float32": (217, 771, 770), "float16": (213, 1062, 1061)}


@pytest.fixture
def converted(monkeypatch):
    """The overloads whose converters have been called."""
    seen = set()

    def noted(op, converter, /, *args, **kwargs):
        seen.add(op)
        return converter(*args, **kwargs)

    for op, converter in list(CONVERTERS.items()):
        monkeypatch.setitem(CONVERTERS, op, functools.partial(noted, op, converter))
    return seen


def check_samples(dtype):
    from tests.compiler.conformance.opinfo import run_samples

    samples = [sample for sample in run_samples(dtype) if sample.outcome != "not exported"]
    counts = len({sample.name for sample in samples}), len(samples), Counter(each.outcome for each in samples)["right"]
    print(*(sample for sample in samples if sample.outcome == "refused"), sep="\n")
    assert [str(sample) for sample in samples if sample.outcome in ("wrong", "failed")] == []
    assert counts[0] >= 80
    assert counts[2] >= 0.95 * len(samples)
    return counts


def test_samples_in_float16():
    assert check_samples("float16") == COUNTS["float16"]


def test_samples_in_float32_and_every_converter(tmp_path, converted):
    from tests.compiler.conformance.overloads import calls
    from tests.compiler.frontend.torch_support import check

    check(tmp_path, calls, normal(2, 3, 4, 5, 6), np.arange(-7, 13).reshape(4, 5) % 17 - 4, tolerance=2e-5)
    counts = check_samples("float32")
    # The kernels of attention, and some matmuls, do not all run on a CPU. They have tests of their own.
    for_a_gpu = ("mm.dtype", "_weight_int4pack_mm.default")
    unseen = (str(op) for op in CONVERTERS if op not in converted)
    assert [name for name in unseen if "_scaled_dot_product" not in name and not name.endswith(for_a_gpu)] == []
    assert counts == COUNTS["float32"]
