"""Small models of other families, with seeded weights, checked against PyTorch in half precision."""

import pytest

import tcsched

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from benchmarks.families.case import Selected  # noqa: E402

pytestmark = pytest.mark.full

STACK = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {
    **STACK,
    "vocab_size": 64,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
DECODER = {**TEXT, "num_key_value_heads": 1, "use_cache": False}
IMAGE = {**STACK, "image_size": 32, "patch_size": 8}
TOKENS, PIXELS, STATE = ("input_ids", "attention_mask"), ("pixel_values",), "last_hidden_state"

# By transformers' name: the settings, the inputs and the outputs.
FAMILIES = {
    "gpt2": ({**TEXT, "use_cache": False}, TOKENS, STATE),
    "qwen2": (DECODER, TOKENS, STATE),
    "distilbert": ({**TEXT, "hidden_dim": 64}, TOKENS, STATE),
    "swin": (
        {"image_size": 32, "embed_dim": 16, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4},
        PIXELS,
        STATE,
    ),
    "clip": (
        {"text_config": TEXT, "vision_config": IMAGE, "projection_dim": 16},
        (*TOKENS, *PIXELS),
        "text_embeds image_embeds",
    ),
}


def inputs_of(names, length):
    generator = torch.Generator().manual_seed(length)
    tensors = {
        "input_ids": torch.randint(3, 64, (2, length), generator=generator),
        "attention_mask": (torch.arange(length) < torch.tensor([[length], [length - 3]])).long(),
        "pixel_values": torch.randn(2, 3, 32, 32, generator=generator).half(),
    }
    tensors["decoder_input_ids"] = tensors["input_ids"].flip(1)
    return [tensors[name] for name in names]


def assert_right(folder, family, settings, names, outputs):
    """A text's length is dynamic, and is checked at another than the one that was traced."""
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **settings))
    axes = tuple(None if name in PIXELS else {1: torch.export.Dim.AUTO} for name in names)
    with torch.no_grad():
        module = Selected(model.eval().half(), names, outputs.split())
        program = torch.export.export(module, tuple(inputs_of(names, 12)), dynamic_shapes=(axes,))
    arrays = dict(zip(program.graph_signature.user_inputs, (x.numpy() for x in inputs_of(names, 9)), strict=True))
    report = tcsched.compile(program, "a100", folder / "model.so", check=arrays).report
    assert {output["ok"] for output in report["check"]["outputs"]} == {True}
    return report


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family(tmp_path, family):
    report = assert_right(tmp_path, family, *FAMILIES[family])
    assert report["tensor_core_share"] > 0.99
    assert any(op["workload"].startswith("attention:") for op in report["ops"] if op["config"])
