"""ONNX's attention operators over a cache whose sequences have lengths of their own, against onnxruntime."""

import numpy as np
import pytest

import tcsched
from tcsched._base.errors import CheckFailed
from tcsched._compiler.frontend.load import load_model
from tcsched._runtime.model.manifest import read_manifest
from tests.compiler.frontend.onnx_support import check, compiled
from tests.compiler.frontend.support import assert_all_close, normal, run_onnxruntime
from tests.compiler.frontend.test_onnx_fused import BATCH, HEADS, HIDDEN, WIDTH, FusedNet
from tests.compiler.passes.models import workloads

ROOM = 12
CACHES = ("past_key", "past_value")


def step_feeds(new, lengths, past):
    """Of a step after which the sequences have these lengths."""
    mask = np.int32(np.arange(max(lengths)) < np.int32(lengths)[:, None])
    caches = {name: normal(BATCH, 2, past, WIDTH, seed=seed, dtype="float16") for seed, name in enumerate(CACHES)}
    return {"qkv": normal(BATCH, new, HIDDEN + 4 * WIDTH, seed=lengths[0], dtype="float16"), "mask": mask, **caches}


def as_genai_exports():
    """The lengths come from a mask, and the caches' head size is only named."""
    net = FusedNet("float16")
    shapes = {"qkv": [BATCH, "new", HIDDEN + 4 * WIDTH], "mask": [BATCH, "total"]}
    for name, array in step_feeds(1, [6, 3], 5).items():
        net.input(name, array, shapes.get(name, [BATCH, 2, "past", "width"]))
    last = net.op("Sub", net.op("ReduceSum", "mask", [1], keepdims=0), np.int32(1))
    total = net.op("Cast", net.op("Gather", net.op("Shape", "mask"), 1), to=6)
    inputs = "qkv", None, None, *CACHES, last, total, *net.tables()
    attributes = {"num_heads": HEADS, "kv_num_heads": 2, "do_rotary": 1}
    return net, net.fused("GroupQueryAttention", *inputs, **attributes, outputs=3)


def shapes_with(past):
    return {"qkv": f"{BATCH}x1..4x128", "mask": f"{BATCH}x1..{ROOM}", "past_key": f"{BATCH}x2x{past}x?"}


@pytest.mark.full
def test_group_query_attention_over_a_growing_or_a_roomy_cache(tmp_path):
    net, outputs = as_genai_exports()
    shapes = shapes_with(f"1..{ROOM}")
    for workload in workloads(load_model(net.model(*outputs), shapes)):
        assert "causal=bottom_right,mask=bool,mask_axes=bk,lengths=1," in workload
    others = step_feeds(4, [4, 2], ROOM), step_feeds(1, [9, 5], ROOM)
    check(tmp_path, net, *outputs, others=others, tolerance=6e-3, shapes=shapes)


@pytest.mark.slow
def test_group_query_attention_writes_its_state_in_place_until_that_is_full(tmp_path):
    """The prompts are padded at their ends. onnxruntime is given its own caches back."""
    net, (y, *presents) = as_genai_exports()
    source, state = net.model(y, *presents), dict(zip(CACHES, presents, strict=True))
    library = tcsched.compile(source, "a100", tmp_path / "model.so", shapes=shapes_with(f"1..{ROOM}"), state=state)
    assert not any(call.schedule == "copy" for call in read_manifest(library.path).calls)
    caches = dict.fromkeys(CACHES, np.zeros((BATCH, 2, ROOM, WIDTH), "float16"))
    with tcsched.load(library.path, "emulator") as model:
        for new, lengths in (4, [4, 2]), *((1, [length, length - 2]) for length in range(5, ROOM + 1)):
            feeds = {name: array for name, array in step_feeds(new, lengths, 1).items() if name not in CACHES}
            wanted, *kept = run_onnxruntime(source, feeds | caches)
            assert_all_close(list(model(feeds).values()), [wanted], 6e-3)
            caches = dict(zip(CACHES, kept, strict=True))
        with pytest.raises(CheckFailed, match="full"):
            model({**feeds, "mask": np.int32(2) * feeds["mask"][:, :7]})


@pytest.mark.parametrize(
    ("is_causal", "keys"),
    [(1, "causal=bottom_right,lengths=1"), pytest.param(0, "lengths=1", marks=pytest.mark.full)],
)
def test_attention_reads_no_key_beyond_its_unpadded_length(tmp_path, is_causal, keys):
    net, lengths = FusedNet("float16", opset=24), np.int64([ROOM, 5])
    operands = net.cache(length=2), net.cache(2, ROOM), net.cache(2, ROOM)
    model = net.model(net.op("Attention", *operands, None, None, None, net.given(lengths), is_causal=is_causal))
    assert workloads(load_model(model))[0].endswith(f"kv_heads=2,{keys}")
    wanted = run_onnxruntime(model, net.feeds)
    for name in operands[1:]:
        net.feeds[name][1, :, 5:] = np.nan
    assert_all_close(compiled(model, tmp_path)(net.feeds), wanted, 6e-3)
