"""PyTorch's OpInfo samples: none is wrong, none fails after import, and nearly all are right."""

from collections import Counter

import pytest

pytest.importorskip("torch")
pytest.importorskip("expecttest")  # OpInfo imports it

pytestmark = pytest.mark.conformance

# As docs/importing.md gives them.
COUNTS = {"float32": {"right": 0, "refused": 0}, "float16": {"right": 0, "refused": 0}}


@pytest.mark.parametrize("dtype", COUNTS)
def test_opinfo_samples(dtype):
    from tests.conformance.opinfo import run_samples

    samples = [sample for sample in run_samples(dtype) if sample.outcome != "not exported"]
    counts = Counter(sample.outcome for sample in samples)
    assert [str(sample) for sample in samples if sample.outcome in ("wrong", "failed")] == []
    assert len({sample.name for sample in samples}) >= 80
    assert counts["right"] >= 0.95 * len(samples)
    assert counts == COUNTS[dtype], [str(sample) for sample in samples if sample.outcome == "refused"]
