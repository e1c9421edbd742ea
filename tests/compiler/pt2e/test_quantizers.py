"""What torchao's quantizers make of small networks runs in int8, and agrees with PyTorch."""

import json
import subprocess
import sys

import numpy as np
import pytest

import tcsched

pytestmark = pytest.mark.full
pytest.importorskip("torchao")

import torch  # noqa: E402

from tests.compiler.pt2e.nets import ConvNet, Encoder, quantized  # noqa: E402

BATCH = torch.export.Dim("batch", max=8)
CASES = {
    "x86": (ConvNet, "x86", {}),
    "x86 reduced, unfolded": (ConvNet, "x86", {"reduce_range": True, "batch": BATCH, "fold_quantize": False}),
    "x86 trained": (ConvNet, "x86", {"is_qat": True}),
    "arm": (ConvNet, "arm", {}),
    "xnnpack by channel": (ConvNet, "xnnpack", {"is_per_channel": True}),
    "x86 encoder": (Encoder, "x86", {}),
    "x86 dynamic": (Encoder, "x86", {"is_dynamic": True, "batch": BATCH}),
    "arm dynamic": (Encoder, "arm", {"is_dynamic": True}),
    "xnnpack encoder": (Encoder, "xnnpack", {"batch": BATCH}),
    "xnnpack in float16": (Encoder, "xnnpack", {"dtype": torch.float16}),
    "xnnpack in integers": (Encoder, "xnnpack", {"use_reference_representation": True}),
}


def assert_near(found, wanted):
    """One value on the other side of a tie moves an output of these small networks by a step."""
    wanted = wanted.detach().float().numpy()
    assert np.linalg.norm(found - wanted) <= 1e-2 * np.linalg.norm(wanted)


@pytest.mark.parametrize("case", CASES)
def test_each_layer_with_weights_is_in_int8(tmp_path, case):
    net, quantizer, options = CASES[case]
    module, program, x = quantized(net, quantizer, **options)
    model = tcsched.compile(program, "a100", tmp_path / "model.so")
    layers = [op for op in model.report["ops"] if op["workload"].startswith(("conv", "dense"))]
    assert layers and all("dtype=int8" in op["workload"] for op in layers)
    assert all(op["config"] or "depthwise" in op["reason"] for op in layers)
    for each in (x, torch.cat([x, x / 2, -x[:1]])) if "batch" in options else (x,):
        assert_near(*model({"x": each.numpy()}, device="emulator").values(), module(each))


@pytest.mark.parametrize("fold_quantize", [True, False])
def test_the_command_needs_no_torchao_and_keeps_the_weights_apart(tmp_path, fold_quantize):
    torch.export.save(quantized(ConvNet, "x86", fold_quantize=fold_quantize)[1], tmp_path / "net.pt2")
    script = "import sys; sys.modules['torchao'] = None; from tcsched._tools.cli.main import main; sys.exit(main())"
    options = ["compile", "net.pt2", "--gpu=a100", "-onet.so", "--weights=net.safetensors", "--check", "--json"]
    done = subprocess.run([sys.executable, "-c", script, *options], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert sum("dtype=int8" in op["workload"] for op in report["ops"]) == 7
    assert report["check"]["outputs"][0]["relative_error"] < 1e-2
