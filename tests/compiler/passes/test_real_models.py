"""ResNet-50 and MiniLM, and the scripts in tutorials/ that compile models."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import tcsched
from benchmarks.export_models import RESNET, images, model_path, sentences
from tcsched._compiler.check.references import reference_outputs
from tcsched._runtime.model.agreement import compare
from tcsched._runtime.model.run import run_model

TUTORIALS = Path(__file__).parents[3] / "tutorials"

pytestmark = pytest.mark.full


@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_resnet_50_agrees_with_its_float32_source_in_few_launches(tmp_path, gpu):
    photo = images(RESNET, 1)
    compiled = tcsched.compile(model_path("resnet50_float16_b1.onnx"), gpu, tmp_path / "resnet.so")
    run = run_model(compiled.path, {"pixel_values": photo.astype("float16")}, "emulator")
    (right,) = onnxruntime.InferenceSession(model_path("resnet50_float32_b1.onnx")).run(None, {"pixel_values": photo})
    found = run.outputs["logits"]
    np.testing.assert_allclose(found, right, atol=0.1)
    np.testing.assert_array_equal(found[0].argsort()[-5:], right[0].argsort()[-5:])
    assert compiled.report["tensor_core_share"] >= 0.999
    reductions = sum(op["config"]["split_k"] > 1 for op in compiled.report["ops"])
    assert sum(run.launches.values()) - reductions <= 65


@pytest.mark.parametrize(("gpu", "quantizer"), [("a100", "x86"), ("h100", "xnnpack")])
def test_resnet_50_from_pt2e_is_all_in_int8(tmp_path, gpu, quantizer):
    pytest.importorskip("torchao")
    path, inputs = model_path(f"resnet50_{quantizer}.pt2"), {"pixel_values": images(RESNET, 1)}
    compiled = tcsched.compile(path, gpu, tmp_path / "resnet.so")
    workloads = [op["workload"] for op in compiled.report["ops"] if op["config"]]
    assert len(workloads) == 54 and all("dtype=int8" in each for each in workloads)
    assert sum("+requantize" in each for each in workloads) >= 52  # the mean and the logits may be float32
    run = run_model(compiled.path, inputs, "emulator")
    (found,), (right,) = run.outputs.values(), reference_outputs(path, None, inputs)[1]
    print(sum(run.launches.values()), "launches;", agreement := compare("logits", found, right, 5e-2))
    assert agreement.ok and found.argmax() == right.argmax()
    assert sum(run.launches.values()) <= 65


def test_the_quantized_minilm_differs_from_onnxruntime_only_by_ties(tmp_path):
    options = {"shapes": {"input_ids": "2x33"}, "check": sentences(2, 33)}
    check = tcsched.compile(model_path("minilm_quantized.onnx"), "a100", tmp_path / "m.so", **options).report["check"]
    (output,) = (check["ties"] or check)["outputs"]
    assert output["relative_error"] < 1e-6


@pytest.mark.parametrize(("gpu", "shape"), [("a100", "2x64"), ("h100", "2x64"), ("a100", "batchxlength")])
def test_minilm_agrees_with_onnxruntime(tmp_path, gpu, shape):
    options = {"shapes": {"input_ids": shape}, "cast": "float16", "check": sentences(2, 64)}
    report = tcsched.compile(model_path("minilm.onnx"), gpu, tmp_path / "minilm.so", **options).report
    assert report["tensor_core_share"] >= 0.999
    assert report["check"]["outputs"][0]["cosine"] >= 0.999


@pytest.mark.parametrize(("script", "words"), [("demo.py", "Lowest cosine"), ("compile_a_model.py", "'hits': 2")])
def test_a_tutorial_runs(tmp_path, script, words):
    done = subprocess.run([sys.executable, TUTORIALS / script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert words in done.stdout
