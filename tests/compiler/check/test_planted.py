"""A failed check names the layer where a fault was planted, and the command that it prints passes."""

from pathlib import Path

import pytest

from tests.compiler.check.planted import MODELS, check, follow_advice, torch_transformer

CASES = [
    pytest.param(
        make, seed, marks=pytest.mark.slow if seed == 1 and make is not torch_transformer else pytest.mark.full
    )
    for make in MODELS
    for seed in (1, 2, 3)
]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of the legacy ONNX exporter
@pytest.mark.parametrize(("make", "seed"), CASES)
def test_the_layer_is_named_and_the_command_passes(capsys, make, seed):
    planted = make(seed)
    status, report, error = check(capsys, planted.file, "--cast", "float16", *planted.options)
    fault = report["check"]["fault"]
    assert (status, fault["layer"], fault["cause"]) == (1, planted.layer, planted.cause)
    assert f"The first layer at fault is {planted.layer!r}" in error
    assert planted.layer in fault["keep"] and len(fault["keep"]) <= 3
    assert [path.name for path in Path().iterdir()] == [planted.file]

    status, report, _ = follow_advice(capsys, error)
    assert (status, report["check"]["ok"]) == (0, True)
    assert report["narrowed"] > 0 and Path("model.so").exists()
