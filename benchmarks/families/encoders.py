"""Transformer encoders, with the hub's weights for their first layers."""

import functools

import numpy as np
import transformers

from benchmarks.export_models import VIT, images, sentences
from benchmarks.families.case import Case, Selected

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BERT = "google-bert/bert-base-uncased"  # it has MiniLM's vocabulary


def _text_encoder(name: str, layers: int, *, dynamic: bool = False, attention: str = "sdpa") -> Case:
    model = transformers.AutoModel.from_pretrained(
        name, num_hidden_layers=layers, add_pooling_layer=False, attn_implementation=attention
    )
    runs = [sentences(2, 33), sentences(3, 70)][: 1 + dynamic]
    axes = {key: {0: "batch", 1: "length"} for key in runs[0] if dynamic}
    return Case(Selected(model, list(runs[0]), ["last_hidden_state"]), runs, axes, longest=512)


def vit(layers: int, *, dynamic: bool = False) -> Case:
    model = transformers.ViTForImageClassification.from_pretrained(VIT, num_hidden_layers=layers)
    runs: list[dict[str, np.ndarray]] = [{"pixel_values": images(VIT, count)} for count in (2, 1)]
    axes = {"pixel_values": {0: "batch"}} if dynamic else {}
    return Case(Selected(model, ["pixel_values"], ["logits"]), runs[: 1 + dynamic], axes, longest=64)


minilm = functools.partial(_text_encoder, MINILM)
minilm_eager = functools.partial(minilm, attention="eager")
minilm_dynamic = functools.partial(minilm, dynamic=True)
bert = functools.partial(_text_encoder, BERT)
bert_dynamic = functools.partial(bert, dynamic=True)
vit_dynamic = functools.partial(vit, dynamic=True)
