"""Language models, with the hub's weights for their first layers."""

import numpy as np
import torch
import transformers

from benchmarks.export_models import SMOLLM2, TEXT, next_token_model, prompt
from benchmarks.families.case import Case, Inputs, Selected

T5 = "google-t5/t5-small"


def tokens(model: str, count: int, text: str = TEXT) -> np.ndarray:
    ids = transformers.AutoTokenizer.from_pretrained(model)(text)["input_ids"]
    return np.resize(np.array(ids, np.int64), (1, count))


class CausalLm(torch.nn.Module):
    """Tokens, a mask and any cached keys and values in; the last token's logits and the longer cache out."""

    def __init__(self, model: str, layers: int) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            model, num_hidden_layers=layers, dtype=torch.float32
        )

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor, *past: torch.Tensor) -> tuple:
        cache = transformers.DynamicCache(config=self.model.config)
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        result = self.model(input_ids, attention_mask, past_key_values=cache, use_cache=True, logits_to_keep=1)
        return result.logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def _prompt(length: int) -> Inputs:
    return {"input_ids": tokens(SMOLLM2, length), "attention_mask": np.ones((1, length), np.int64)}


def smollm2_prefill(layers: int) -> Case:
    axes = {name: {1: "length"} for name in ("input_ids", "attention_mask")}
    return Case(CausalLm(SMOLLM2, layers), [_prompt(19), _prompt(70)], axes)


def smollm2_decode(layers: int) -> Case:
    module = CausalLm(SMOLLM2, layers).eval()
    names = [f"past_{kind}_{layer}" for layer in range(layers) for kind in ("key", "value")]

    def step(past: int) -> Inputs:
        with torch.no_grad():
            _, *cache = module(*map(torch.from_numpy, _prompt(past).values()))
        whole = _prompt(past + 1)
        arrays = (tensor.contiguous().numpy() for tensor in cache)
        return {**whole, "input_ids": whole["input_ids"][:, past:].copy(), **dict(zip(names, arrays, strict=True))}

    axes = {"attention_mask": {1: "past+1"}, **{name: {2: "past"} for name in names}}
    return Case(module, [step(19), step(1), step(130)], axes)


def gpt2(layers: int) -> Case:
    axes = {name: {1: "length"} for name in ("input_ids", "attention_mask")}
    return Case(next_token_model(layers), [prompt(19), prompt(1), prompt(70)], axes, longest=1024)


def t5_small(layers: int) -> Case:
    model = transformers.T5ForConditionalGeneration.from_pretrained(
        T5, num_layers=layers, num_decoder_layers=layers, use_cache=False
    )
    inputs = {
        "input_ids": tokens(T5, 40, f"translate English to German: {TEXT}"),
        "attention_mask": (np.arange(40) < 33).astype(np.int64)[None],
        "decoder_input_ids": tokens(T5, 9, "<pad> Ein Tensorkern multipliziert zwei kleine Matrizen."),
    }
    return Case(Selected(model, list(inputs), ["logits"]), [inputs])
