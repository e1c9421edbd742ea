"""Tiny seeded decoders of transformers, with its static cache, against its own logits for the whole text."""

import numpy as np
import pytest

import tcsched
from tcsched._base.errors import CheckFailed
from tcsched._runtime.model.manifest import read_manifest
from tests.compiler.state.support import operators_of, torch

pytestmark = pytest.mark.full

ROOM, WINDOW = 24, 6
SIZES = {
    **{"vocab_size": 128, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "initializer_range": 0.08},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}
SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "Llama": {},
    "Qwen3": {},
    "Gemma3Text": SLIDING,
    "Gemma2": SLIDING,
    "Mistral": {"sliding_window": WINDOW},
    "Phi3": {},
    "Qwen2": {},
    "Qwen3Moe": {
        **{"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
        "experts_implementation": "batched_mm",
    },
    "GPT2": {"num_key_value_heads": 2},
}


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


def tiny(transformers, family):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**SIZES | FAMILIES[family])
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()


def text(rows):
    return torch.randint(3, SIZES["vocab_size"], (rows, ROOM), generator=torch.Generator().manual_seed(1))


def assert_logits_agree(found, wanted):
    assert np.linalg.norm(np.float32(found) - np.float32(wanted)) < 0.01 * np.linalg.norm(np.float32(wanted))


def assert_cache_is_in_place(compiled):
    assert "copy_state" not in operators_of(compiled)
    moved = (each["least_bytes"] for each in compiled.report["fallback"] if each["schedule"] == "copy")
    assert sum(moved) <= 16


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_decodes_through_the_module_that_transformers_exports(transformers, family, tmp_path):
    """The text is longer than the sliding window."""
    from transformers.integrations.executorch import TorchExportableModuleForDecoderOnlyLM

    lm, tokens = tiny(transformers, family), text(1)
    wanted = lm(tokens).logits.detach()
    lm.generation_config.cache_implementation = "static"
    new = torch.export.Dim("new", min=1, max=ROOM - 1)
    program = TorchExportableModuleForDecoderOnlyLM(lm, batch_size=1, max_cache_len=ROOM).export(
        input_ids=tokens[:, :3],
        cache_position=torch.arange(3),
        dynamic_shapes={"input_ids": {1: new}, "cache_position": {0: new}},
        strict=False,
    )
    compiled = tcsched.compile(program, "a100", tmp_path / "model.so")
    assert_cache_is_in_place(compiled)
    with tcsched.load(compiled.path, "emulator") as model:
        for first, end in ((0, 9), (9, 10), (10, 11), (11, 12), (12, 23), (23, 24)):
            inputs = {"input_ids": tokens[:, first:end].numpy(), "cache_position": np.arange(first, end)}
            assert_logits_agree(model(inputs)["output"], wanted[:, first:end])
        with pytest.raises(CheckFailed, match="full"):
            model({**inputs, "cache_position": np.array([ROOM])})


@pytest.mark.parametrize("family", ["Qwen3", "Gemma3Text"])
def test_the_tutorial_exports_other_families_too(transformers, family, tmp_path):
    from tutorials.generate_text import export

    lm, tokens = tiny(transformers, family), text(1)
    wanted = lm(tokens).logits.detach()
    compiled = tcsched.compile(export(lm), "h100", tmp_path / "model.so")
    assert_cache_is_in_place(compiled)
    assert any("head_norm" in op["workload"] for op in compiled.report["ops"]), "the rotation is not fused"
    for first, end in ((0, 4), (4, 5), (5, 9), (9, 10), (10, 11)):
        found = compiled({"tokens": tokens[:, first:end].numpy()}, device="emulator")["output"]
        assert_logits_agree(found[:, 0], wanted[:, end - 1])


def test_a_batch_of_sequences_of_different_lengths_decodes(transformers, tmp_path):
    lm, tokens, padding = tiny(transformers, "Llama"), text(3), [0, 4, 6]

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lm, self.cache = lm, transformers.StaticCache(config=lm.config, max_cache_len=ROOM)
            self.cache.early_initialization(3, 1, 64, torch.float16, "cpu")
            for number, layer in enumerate(self.cache.layers):
                for name in ("keys", "values", "cumulative_length"):
                    self.register_buffer(f"{name}_{number}", getattr(layer, name), persistent=False)

        def forward(self, ids, mask):
            places = (mask.cumsum(1) - 1).clamp(min=0)[:, torch.arange(ids.shape[1]) + self.cumulative_length_0]
            return self.lm(ids, mask, position_ids=places, cache=self.cache, logits_to_keep=1).logits

    mask = (torch.arange(ROOM) >= torch.tensor(padding)[:, None]).long()
    wanted = [lm(row[None, first:]).logits[0].detach() for row, first in zip(tokens, padding, strict=True)]
    axes = ({1: torch.export.Dim("new", min=1, max=ROOM - 1)}, None)
    program = torch.export.export(Step(), (tokens[:, :5].clone(), mask), dynamic_shapes=axes)
    compiled = tcsched.compile(program, "h100", tmp_path / "model.so", check=True, weights=tmp_path / "w.safetensors")
    assert_cache_is_in_place(compiled)
    with tcsched.load(compiled.path, "emulator", weights=compiled.weights) as model:
        for first, end in ((0, 7), (7, 8), (8, 9), (9, 10)):
            logits = model({"ids": tokens[:, first:end].numpy(), "mask": mask.numpy()})["output"]
            for found, own, start in zip(logits, wanted, padding, strict=True):
                assert_logits_agree(found[0], own[end - 1 - start])


@pytest.mark.filterwarnings("error::tcsched._base.errors.TcschedWarning")
@pytest.mark.parametrize("dynamo", [False, True])
def test_an_onnx_export_with_a_growing_cache_has_one_shape_for_every_step(transformers, dynamo, tmp_path):
    lm, tokens = tiny(transformers, "Llama").float(), text(2)
    pasts = [f"past.{layer}.{kind}" for layer in range(2) for kind in ("key", "value")]

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lm = lm

        def forward(self, ids, mask, places, *past):
            cache = transformers.DynamicCache(config=lm.config)
            for layer in range(2):
                cache.update(*past[2 * layer : 2 * layer + 2], layer)
            logits = self.lm(ids, mask, position_ids=places, cache=cache).logits
            return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))

    axes = {"ids": {1: "new"}, "mask": {1: "total"}, "places": {1: "new"}, **{name: {2: "past"} for name in pasts}}
    example = *(torch.ones(2, count).long() for count in (3, 8, 3)), *(torch.zeros(2, 1, 5, 64) for _ in pasts)
    names = {
        "input_names": list(axes),
        "output_names": ["logits", *(each.replace("past", "present") for each in pasts)],
    }
    listed = (*list(axes.values())[:3], tuple(axes[name] for name in pasts))
    dynamic = {"dynamic_shapes": listed} if dynamo else {"dynamic_axes": axes}
    torch.onnx.export(Step().eval(), example, tmp_path / "model.onnx", dynamo=dynamo, **names, **dynamic)
    shapes = {"ids": f"2x1..{ROOM}", "mask": f"2x1..{ROOM}", pasts[0]: f"2x1x0..{ROOM}x64"}
    options = {"shapes": shapes, "state": {"past.*": "present.*"}, "cast": "float16", "check": True}
    compiled = tcsched.compile(tmp_path / "model.onnx", "a100", tmp_path / "model.so", **options)
    assert_cache_is_in_place(compiled)
    assert read_manifest(compiled.path).padded_inputs == {"mask": (2, ROOM)}
    mask = (torch.arange(ROOM) >= torch.tensor([[0], [3]])).long()
    places = (mask.cumsum(1) - 1).clamp(min=0)
    wanted = lm(tokens, mask, position_ids=places).logits.detach()
    with tcsched.load(compiled.path, "emulator") as model:
        assert model.state[pasts[0]].dtype == "float16"
        for first, end in ((0, 5), (5, 6), (6, 7), (7, ROOM)):
            inputs = {"ids": tokens[:, first:end], "mask": mask[:, :end], "places": places[:, first:end]}
            assert_logits_agree(model(inputs)["logits"][:, -1], wanted[:, end - 1])
