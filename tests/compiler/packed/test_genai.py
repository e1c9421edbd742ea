"""onnxruntime-genai's default int4 export of SmolLM2, whole."""

import numpy as np
import pytest

import tcsched
from benchmarks.export_models import genai_int4

pytestmark = pytest.mark.full

LAYERS = 30
PROMPT = [504, 3575, 282]


@pytest.mark.parametrize(("provider", "cast"), [("cuda", None), ("cpu", "float16")])
def test_it_agrees_with_onnxruntime_and_stays_packed(tmp_path, provider, cast):
    source = genai_int4(provider)
    cache = {
        f"past_key_values.{layer}.{part}": [1, 3, "past:0..63", 64]
        for layer in range(LAYERS)
        for part in ("key", "value")
    }
    shapes = {"input_ids": [1, "length:1..16"], "attention_mask": [1, "total:1..79"], **cache}
    inputs = {"input_ids": np.array([PROMPT]), "attention_mask": np.ones((1, len(PROMPT)), np.int64)}
    inputs |= dict.fromkeys(cache, np.zeros((1, 3, 0, 64), "float32" if cast else "float16"))
    report = tcsched.compile(source, "a100", tmp_path / "model.so", shapes=shapes, cast=cast, check=inputs).report

    logits = report["check"]["outputs"][0]
    share = report["memory"]["weights"] / sum(file.stat().st_size for file in source.parent.glob("model.onnx*"))
    print(f"The logits' relative error is {logits['relative_error']:.1e}. The weights take {share:.3f} of the file.")
    assert logits["cosine"] > 0.9999
    assert share <= 1.1
    assert {op["implementation"] for op in report["ops"] if op["workload"].startswith("dense")} == {"mma_packed"}
