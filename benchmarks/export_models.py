"""Exports or fetches the real models that the benchmarks and the large tests use, into a cache folder.

    python -m benchmarks.export_models [NAME ...]

prints each file's path. It needs the `dev` and `models` extras. A file that is already there is kept.
"""

import argparse
import functools
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from tcsched._base.files import atomic_write

RESNET = "microsoft/resnet-50"
VIT = "google/vit-base-patch16-224"
BERT = "google-bert/bert-base-uncased"
MINILM = "Xenova/all-MiniLM-L6-v2"
GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

IMAGE_SIDE = 224
# Each model's own preprocessing: the mean and the deviation of a colour channel.
NORMALISATION = {RESNET: ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), VIT: ((0.5,) * 3, (0.5,) * 3)}

TEXT = (
    "A tensor core multiplies two small matrices and adds the result to a third, all in one instruction. "
    "The ferry leaves the harbour at dawn, and the islands rise out of the mist one after another. "
    "She kneaded the dough for ten minutes, covered the bowl with a cloth and left it near the stove. "
    "Interest rates rose again in the spring, so fewer families could afford to buy their first house. "
    "The goalkeeper dived to her left and pushed the ball around the post in the last minute of the match. "
    "Old glaciers hold bubbles of air that tell us what the climate was like long before anyone measured it. "
)


def models_dir() -> Path:
    return Path(os.environ.get("TCSCHED_MODELS_DIR") or platformdirs.user_cache_path("tcsched-models"))


def model_path(name: str) -> Path:
    """The path of a file of `MAKERS`, made now if it is not there."""
    path = models_dir() / name
    if not path.exists():
        with atomic_write(path, make_folder=True) as temporary, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            MAKERS[name](temporary)
    return path


def genai_int4(provider: str) -> Path:
    """onnxruntime-genai's default int4 export of SmolLM2: in float16 for "cuda", and in float32 for "cpu"."""
    folder = models_dir() / f"smollm2_int4_{provider}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as work:
            options = ["-m", SMOLLM2, "-p", "int4", "-e", provider, "-o", "out", "--extra_options", "hf_token=false"]
            subprocess.run([sys.executable, "-m", "onnxruntime_genai.models.builder", *options], cwd=work, check=True)
            Path(work, "out").rename(folder)
    return folder / "model.onnx"


def images(model: str, count: int) -> np.ndarray:
    """Crops of the photograph that ships with matplotlib, as float32 NCHW, normalised for `model`."""
    from matplotlib import cbook
    from PIL import Image

    photo = Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)).convert("RGB")
    crops = []
    for index in range(count):
        side = min(photo.size) * (16 - index % 12) // 16
        left, top = (photo.width - side) // 2, (photo.height - side) * (index % 3 + 1) // 4
        crop = photo.resize((IMAGE_SIDE, IMAGE_SIDE), Image.Resampling.BICUBIC, (left, top, left + side, top + side))
        crops.append(np.asarray(crop)[:, :: -1 if index % 2 else 1])
    mean, deviation = NORMALISATION[model]
    return np.ascontiguousarray(((np.stack(crops) / 255 - mean) / deviation).transpose(0, 3, 1, 2), np.float32)


def sentences(count: int, length: int) -> dict[str, np.ndarray]:
    """MiniLM's inputs for `count` passages, padded to `length` tokens. Each passage is shorter than the one before."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(model_path("minilm_tokenizer.json")))
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length)
    words = TEXT.split()
    passages = [" ".join(words[7 * index :][: max(2, 3 * length // (4 + index))]) for index in range(count)]
    encoded = tokenizer.encode_batch(passages)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(one, field) for one in encoded], np.int64) for name, field in fields.items()}


def prompt(length: int) -> dict[str, np.ndarray]:
    """GPT-2's inputs for the first `length` tokens of the text."""
    from tokenizers import Tokenizer

    ids = Tokenizer.from_file(str(model_path("gpt2_tokenizer.json"))).encode(TEXT).ids
    return {"input_ids": np.resize(np.int64(ids), (1, length)), "attention_mask": np.ones((1, length), np.int64)}


def next_token_model(layers: int | None = None) -> Any:
    """The hub's GPT-2, or its first layers, as a float32 PyTorch module from a prompt to the next token's logits."""
    import torch
    import transformers

    class NextToken(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            config = {} if layers is None else {"n_layer": layers}
            self.model = transformers.AutoModelForCausalLM.from_pretrained(GPT2, **config)

        def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
            result = self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False, logits_to_keep=1)
            return result.logits[:, 0]

    return NextToken().eval()


def classifier(model: str, dtype: str) -> Any:
    """The hub's image classifier as a PyTorch module from pixels to logits."""
    import torch
    import transformers

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = transformers.AutoModelForImageClassification.from_pretrained(model)

        def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
            return self.model(pixel_values=pixel_values).logits

    return Logits().eval().to(getattr(torch, dtype))


def _example(model: str, dtype: str, batch: int) -> tuple[Any]:
    import torch

    return (torch.from_numpy(images(model, batch).astype(dtype)),)


def _export_program(model: str, dtype: str, batch: int, path: Path) -> None:
    import torch

    torch.export.save(torch.export.export(classifier(model, dtype), _example(model, dtype, batch)), path)


def _export_bert(batch: int, path: Path) -> None:
    """With a head for question answering, as TensorRT's demo has. The head's weights are random."""
    import torch
    import transformers

    from benchmarks.families.case import Selected

    inputs = sentences(batch, 128)  # MiniLM has BERT's vocabulary
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(BERT, dtype="float16")
    module = Selected(model, list(inputs), ["start_logits", "end_logits"]).eval()
    torch.export.save(torch.export.export(module, tuple(map(torch.from_numpy, inputs.values()))), path)


def _export_bert_onnx(path: Path) -> None:
    from benchmarks.families import case, encoders

    case.export(encoders.bert_dynamic(12), "legacy.onnx", path)


def _export_gpt2_program(path: Path) -> None:
    import torch

    example = tuple(map(torch.from_numpy, prompt(64).values()))
    torch.export.save(torch.export.export(next_token_model().half(), example), path)


def _export_gpt2_onnx(path: Path) -> None:
    import torch

    inputs, length = prompt(64), torch.export.Dim("length", max=1024)
    torch.onnx.export(
        next_token_model(),
        tuple(map(torch.from_numpy, inputs.values())),
        path,
        input_names=list(inputs),
        output_names=["logits"],
        dynamic_shapes=[{1: length}] * len(inputs),
        external_data=False,
        verbose=False,
    )


def _export_onnx(dtype: str, batch: int, path: Path) -> None:
    import torch

    torch.onnx.export(
        classifier(RESNET, dtype),
        _example(RESNET, dtype, batch),
        path,
        input_names=["pixel_values"],
        output_names=["logits"],
        opset_version=18,
        external_data=False,
        verbose=False,
    )


def _export_untrained(name: str, path: Path) -> None:
    import torch

    from benchmarks.untrained import network

    model, side = network(name)
    torch.export.save(torch.export.export(model.half(), (torch.zeros(1, 3, side, side).half(),)), path)


def _quantize(form: str, path: Path) -> None:
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self.feeds = ({"pixel_values": image[None]} for image in images(RESNET, 12))

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.feeds, None)

    prepared = path.with_name("prepared.onnx")
    quantization.quant_pre_process(model_path("resnet50_float32_b1.onnx"), prepared, skip_symbolic_shape=True)
    quantization.quantize_static(
        prepared,
        path,
        Calibration(),
        quant_format=quantization.QuantFormat[form],
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
    )


def _quantize_pt2e(quantizer_name: str, path: Path) -> None:
    import torch
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86
    from torchao.testing.pt2e import _xnnpack_quantizer as xnnpack

    if quantizer_name == "x86":
        quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    else:
        quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config(True))
    example = _example(RESNET, "float32", 1)
    module = prepare_pt2e(torch.export.export(classifier(RESNET, "float32"), example).module(), quantizer)
    with torch.no_grad():
        for image in torch.from_numpy(images(RESNET, 12)).split(1):
            module(image)
    torch.export.save(torch.export.export(convert_pt2e(module), example), path)


def _fetch(model: str, file: str, path: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(model, file), path)


MAKERS: dict[str, Callable[[Path], None]] = {
    "minilm.onnx": functools.partial(_fetch, MINILM, "onnx/model.onnx"),
    "minilm_quantized.onnx": functools.partial(_fetch, MINILM, "onnx/model_quantized.onnx"),
    "minilm_tokenizer.json": functools.partial(_fetch, MINILM, "tokenizer.json"),
    "gpt2_tokenizer.json": functools.partial(_fetch, GPT2, "tokenizer.json"),
    "bert_float32.onnx": _export_bert_onnx,
    "gpt2_float16.pt2": _export_gpt2_program,
    "gpt2_float32.onnx": _export_gpt2_onnx,
    **{
        f"resnet50_{dtype}_b{batch}.onnx": functools.partial(_export_onnx, dtype, batch)
        for batch in (1, 8)
        for dtype in ("float16", "float32")
    },
    "resnet50_qdq.onnx": functools.partial(_quantize, "QDQ"),
    "resnet50_qoperator.onnx": functools.partial(_quantize, "QOperator"),
    **{f"resnet50_{name}.pt2": functools.partial(_quantize_pt2e, name) for name in ("x86", "xnnpack")},
    **{f"resnet50_float16_b{n}.pt2": functools.partial(_export_program, RESNET, "float16", n) for n in (1, 8, 32)},
    **{f"bert_float16_b{n}.pt2": functools.partial(_export_bert, n) for n in (1, 8, 32)},
    **{
        f"{name}_float16_b1.pt2": functools.partial(_export_untrained, name)
        for name in ("mobilenetv2", "convnext", "unet")
    },
    "vit_float16_b1.pt2": functools.partial(_export_program, VIT, "float16", 1),
    "vit_float32_b1.pt2": functools.partial(_export_program, VIT, "float32", 1),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(MAKERS)}")
    names = parser.parse_args().names or list(MAKERS)
    if strangers := [name for name in names if name not in MAKERS]:
        parser.error(f"unknown model {strangers[0]!r}. Choose from: {', '.join(MAKERS)}.")
    for name in names:
        print(model_path(name), flush=True)


if __name__ == "__main__":
    main()
