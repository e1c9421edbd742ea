"""Attention in float64, written apart from the workload's own reference, and seeded pairs of shape and config."""

import random

import numpy as np

import tcsched
from tcsched._runtime.emulated import emulate
from tcsched._workloads.samples import mismatch, sample_inputs

KEYS = ("block_m", "block_n", "warps", "stages", "split_k")


def config(*values):
    return {"template": "flash", **dict(zip(KEYS, values, strict=True))}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("float16")


def band(queries, keys, causal="", window=0):
    ahead = np.arange(keys) - np.arange(queries)[:, None] - (keys - queries if causal == "bottom_right" else 0)
    return ((ahead <= 0) | (not causal)) & ((abs(ahead) < window) | (not window))


def seen_in_cache(queries, keys, causal="", window=0, lengths=None, starts=(0,)):
    """[batch, 1, queries, keys]."""
    lengths, starts = (np.int64(each).reshape(-1, 1, 1, 1) for each in (keys if lengths is None else lengths, starts))
    places = np.arange(keys)
    ahead = places - np.arange(queries)[:, None] - (lengths - queries if causal == "bottom_right" else 0)
    in_band = ((ahead <= 0) | (not causal)) & ((abs(ahead) < window) | (not window))
    return in_band & (starts <= places) & (places < lengths)


def attend(q, k, v, mask=None, filled=False, *, causal="", scale=None, empty=0.0, window=0, soft_cap=0):
    """Of [..., heads, length, width] operands: the output, and Σ probability × |v|, which errors scale by."""
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    if q.ndim > 2:
        k, v = (np.repeat(x, max(q.shape[-3] // x.shape[-3], 1), -3) if x.ndim > 2 else x for x in (k, v))
    scores = q @ k.swapaxes(-1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores
    scores, (queries, keys) = np.where(filled, 0, scores), scores.shape[-2:]
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else np.float64(np.float32(scores + mask))
    scores = np.where(band(queries, keys, causal, window), scores, -np.inf)
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights = np.where((scores == -np.inf).all(-1, keepdims=True), empty, weights / weights.sum(-1, keepdims=True))
        return weights @ v, weights @ abs(v)


def assert_close(output, expected, magnitude):
    """For moderate scores. Rounding the probabilities and the output each cost 2⁻¹¹, and all else far less."""
    assert output.shape == expected.shape
    np.testing.assert_array_equal(np.isnan(output), np.isnan(expected))
    assert not (abs(output - expected) > 2**-10 * 1.25 * magnitude + 2**-20).any()


def attend_as(workload, inputs):
    """`attend`, with the tensors in a static workload's layouts."""
    shapes = (workload.heads, workload.seq_q), *[(workload.kv_heads, workload.seq_kv)] * 2
    widths = workload.head_dim, workload.head_dim, workload.value_dim
    operands = []
    for index, (tensor, shape, width) in enumerate(zip(inputs, shapes, widths, strict=False)):
        heads_last = workload.layout[index] == "BSHD"
        outer, inner = shape[::-1] if heads_last else shape
        columns = tensor.reshape(len(tensor), outer, -1)[..., workload.offset[index] :][..., : inner * width]
        operand = columns.reshape(-1, outer, inner, width).swapaxes(1, 1 + heads_last)
        operands.append(np.broadcast_to(operand, (workload.b, *operand.shape[1:])))
    empty = np.nan if workload.empty_rows == "nan" else 0.0
    keys = {key: getattr(workload, key) for key in ("causal", "scale", "window", "soft_cap")}
    masks = inputs[3 : 3 + len(workload.masks)]
    if workload.key_bounds:
        bounds = dict(zip((each.name for each in workload.key_bounds), inputs[3 + len(masks) :], strict=True))
        seen = seen_in_cache(workload.seq_q, workload.seq_kv, keys.pop("causal"), keys.pop("window"), **bounds)
        mask, *filled = masks or [np.True_]
        masks = [np.where(seen, mask, mask.dtype.type(-np.inf if workload.adds_mask else False)), *filled]
    results = attend(*operands, *masks, **keys, empty=empty)
    return [result.swapaxes(1, 1 + (workload.layout[3] == "BSHD")) for result in results]


def with_large_scores(inputs, factor):
    return [(x * np.float16(factor)) for x in inputs[:2]] + inputs[2:]


def assert_right(kernel, seed=0):
    """On ordinary and on large scores, and at other extents than the typical ones."""
    generator = random.Random(seed)
    others = {key: generator.randint(1, 2 * value) for key, value in kernel.workload.extents.items()}
    for extents in [{}, others] if others else [{}]:
        workload = kernel.workload.at(**extents)
        inputs = sample_inputs(workload, exact=False, seed=seed)
        output = emulate(kernel, inputs).output
        assert mismatch(workload, inputs, output, exact=False) is None
        if workload.mask != "float16":  # a sum with its finfo.min is coarse, which only the derived bound allows for
            assert_close(output, *attend_as(workload, inputs))
        large = with_large_scores(sample_inputs(workload, exact=True, seed=seed), generator.choice([8, 128, 16384]))
        assert mismatch(workload, large, emulate(kernel, large).output, exact=True) is None


def random_spec(generator):
    def sometimes(share):
        return generator.random() < share

    kv_heads, width = generator.choice([1, 1, 2, 3]), generator.randrange(8, 257 if sometimes(0.25) else 129, 8)
    keys = {
        "b": generator.choice([1, 2, 3]),
        "heads": kv_heads * generator.choice([1, 1, 2, 3, 8]),
        "kv_heads": kv_heads,
        "seq_q": generator.choice([1, 2, 16, 64, generator.randint(1, 40), generator.randint(1, 150)]),
        "seq_kv": generator.choice([1, 64, 128, 8 * generator.randint(1, 40), *generator.sample(range(1, 400), 3)]),
        "head_dim": width,
        "value_dim": generator.randrange(8, 257, 8) if sometimes(0.2) else width,
        "causal": generator.choice([0, 0, "top_left", "bottom_right"]),
        "empty_rows": generator.choice(["zero", "zero", "nan"]),
        "out": "float32" if sometimes(0.15) else "float16",
    }
    if sometimes(0.3):
        keys["scale"] = generator.choice([1, 0.01, 0.37, -0.2, 0])
    if sometimes(0.6):
        keys["mask"] = generator.choice(["bool", "float16", "float32"])
        keys["mask_axes"] = "".join(axis for axis in "bhqk" if sometimes(0.9 if axis == "k" else 0.6)) or "none"
    dynamic = [key for key in ("b", "seq_q", "seq_kv") if sometimes(0.25)]
    layouts = [generator.choice(["BHSD", "BSHD"]) for _ in range(4)]
    pitches, offsets = [0, 0, 0], [0, 0, 0]
    for index, (heads, length) in enumerate([("heads", "seq_q"), ("kv_heads", "seq_kv"), ("kv_heads", "seq_kv")]):
        inner = heads if layouts[index] == "BSHD" else length
        if inner not in dynamic and sometimes(0.4):
            offsets[index] = 8 * generator.randint(0, 9)
            columns = keys[inner] * keys["value_dim" if index == 2 else "head_dim"]
            pitches[index] = offsets[index] + columns + 8 * generator.randint(0, 9)
    keys.update(layout="+".join(layouts), pitch="x".join(map(str, pitches)), offset="x".join(map(str, offsets)))
    if dynamic:
        keys["dynamic"] = "+".join(dynamic)
    if sometimes(0.1):
        keys["broadcast"] = generator.choice(["q", "k", "k+v"])
    if keys.get("mask", "bool") != "bool" and sometimes(0.4):
        keys["masked_fill"] = 1
    if keys["empty_rows"] == "zero" and sometimes(0.3):
        keys["nan_rows"] = "zero"
    if sometimes(0.3):
        keys["window"] = generator.choice([1, 16, 64, *generator.sample(range(2, 200), 3)])
    if sometimes(0.25):
        keys["soft_cap"] = generator.choice([0.5, 3, 30, 50, 1000])
    return "attention:" + ",".join(f"{key}={value}" for key, value in keys.items())


def random_pair(seed, random_spec=random_spec):
    """Half of the configs are from the space. The others need only be legal, as a user's are."""
    generator = random.Random(seed)
    spec, gpu = random_spec(generator), generator.choice(["a100", "a100", "rtx4090", "h100"])
    while seed % 2:
        warps = generator.choice([1, 2, 4, 8])
        knobs = 16 * warps * generator.choice([1, 1, 2, 3]), generator.choice([16, 32, 64]), warps
        given = config(*knobs, generator.randint(1, 4), generator.choice([1, 1, 2, 3, 11, 16]))
        try:
            tcsched.estimate(spec, gpu, given)
        except tcsched.TcschedError:
            continue
        return spec, gpu, given
    return spec, gpu, generator.choice(tcsched.space(spec, gpu))
