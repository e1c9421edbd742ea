"""A tiny Llama of the decoding benchmark's form: its launches, and its logits against onnxruntime's."""

import numpy as np
import pytest

import tcsched
from benchmarks.decoding import Library
from benchmarks.decoding_model import STATE, Export, Llama
from tcsched._cuda.gpus import resolve_gpu
from tcsched._runtime.model.manifest import read_manifest
from tests.compiler.frontend.support import run_onnxruntime

TINY = Llama(2, width=128, hidden=256, heads=4, heads_kv=2, head_dim=32, vocabulary=96, is_tied=False)
CAPACITY = 48


@pytest.mark.parametrize(
    ("gpu", "int4", "lengths"),
    [
        pytest.param("h100", True, [1, 1, 1], marks=pytest.mark.slow),
        *(
            pytest.param(gpu, int4, [40, 1, 1], marks=pytest.mark.full)
            for gpu, int4 in (("a100", True), ("h100", False))
        ),
    ],
)
def test_a_layer_decodes_as_onnxruntime_does_in_five_launches(tmp_path, gpu, int4, lengths):
    source = Export(TINY, int4=int4, capacity=CAPACITY).model()
    shapes = {"input_ids": f"1x1..{max(lengths)}" if max(lengths) > 1 else "1x1"}
    path = tcsched.compile(source, gpu, tmp_path / "llama.so", shapes=shapes, state=STATE).path
    library = Library(read_manifest(path), resolve_gpu(gpu))
    assert library.launches(library.layer) == 5 and library.launches(library.layer, max(lengths)) <= 8

    names, generator = [each.name for each in source.graph.input[2:]], np.random.default_rng(0)
    caches = [np.zeros((1, TINY.heads_kv, CAPACITY, TINY.head_dim), np.float16)] * len(names)
    with tcsched.load(path, "emulator") as model:
        for new, total in zip(lengths, np.cumsum(lengths), strict=True):
            ids, mask = generator.integers(TINY.vocabulary, size=(1, new)), np.int64([np.arange(CAPACITY) < total])
            inputs = {"input_ids": ids, "attention_mask": mask}
            wanted, *caches = run_onnxruntime(source, inputs | dict(zip(names, caches, strict=True)))
            np.testing.assert_allclose(model(inputs)["logits"], wanted, atol=0.02)


@pytest.mark.full
@pytest.mark.parametrize("shape", ["1x1..40", "1x40"])
def test_a_prompt_whose_weights_are_widened_first_agrees_with_onnxruntime(tmp_path, shape):
    source = Export(TINY, int4=True, capacity=CAPACITY).model()
    rule = {"condition": lambda workload, _: workload.norm and workload.m > 16, "config": {"template": "wgmma"}}
    with tcsched.strategy.register("dense", "widened", **rule):
        path = tcsched.compile(source, "h100", tmp_path / "llama.so", shapes={"input_ids": shape}, state=STATE).path
    library = Library(read_manifest(path), resolve_gpu("h100"))
    assert sum("wgmma'" in line and "uint4" in line for line in library.described(40)) >= 2 * TINY.layers
    assert library.launches(library.layer, 40) <= 8

    inputs = {"input_ids": np.arange(40)[None], "attention_mask": np.int64([np.arange(CAPACITY) < 40])}
    cache = np.zeros((1, TINY.heads_kv, CAPACITY, TINY.head_dim), np.float16)
    wanted, *_ = run_onnxruntime(source, inputs | {each.name: cache for each in source.graph.input[2:]})
    with tcsched.load(path, "emulator") as model:
        np.testing.assert_allclose(model(inputs)["logits"], wanted, atol=0.02)


@pytest.mark.full
def test_a_dynamic_batch_of_different_lengths_decodes_in_five_launches(tmp_path):
    source = Export(TINY, int4=False, capacity=CAPACITY).model("batch")
    path = tcsched.compile(source, "a100", tmp_path / "llama.so", shapes={"input_ids": "1..4x1"}, state=STATE).path
    library = Library(read_manifest(path), resolve_gpu("a100"))
    assert library.launches(library.layer, 3) == 5

    names, generator = [each.name for each in source.graph.input[2:]], np.random.default_rng(0)
    with tcsched.load(path, "emulator") as model:
        for lengths in ([[1, 1, 1], [2, 1, 2], [3, 2, 2]], [[1], [2]]):
            model.reset()
            caches = [np.zeros((len(lengths[0]), TINY.heads_kv, CAPACITY, TINY.head_dim), np.float16)] * len(names)
            for totals in np.array(lengths)[..., None]:
                ids, mask = generator.integers(TINY.vocabulary, size=totals.shape), np.arange(CAPACITY) < totals
                inputs = {"input_ids": ids, "attention_mask": np.int64(mask)}
                wanted, *caches = run_onnxruntime(source, inputs | dict(zip(names, caches, strict=True)))
                np.testing.assert_allclose(model(inputs)["logits"], wanted, atol=0.02)
