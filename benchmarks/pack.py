"""Writes the pack of `make pack`: whole float16 models with dynamic shapes, and candidates for every suite.

    python -m benchmarks.pack [MODEL ...] [--gpu h100] [--log tuned.jsonl] [--no-kernels] [-o pack.pyz]

The architectures are transformers' and the weights are seeded, so it needs no network. It exits with 1 if the pack
is over 50 MB.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from benchmarks.untrained import Logits, with_random_weights
from tcsched._cuda.gpus import resolve_gpu
from tcsched._tools.cli.main import main as tcsched_command
from tcsched._tools.targets import suites_for

MOST_BYTES = 50_000_000
BATCHES, TOKENS = (1, 8, 32), 128
_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}


class Encoder(torch.nn.Module):
    def __init__(self, **config: int) -> None:
        super().__init__()
        self.model = transformers.BertModel(transformers.BertConfig(**config), add_pooling_layer=False)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


class Decoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, logits_to_keep=1).logits


def classifier(config: transformers.PretrainedConfig) -> torch.nn.Module:
    return Logits(transformers.AutoModelForImageClassification.from_config(config))


MODELS = {
    "bert-base": Encoder,
    "resnet-50": lambda: classifier(transformers.ResNetConfig(num_labels=1000)),
    "minilm": lambda: Encoder(**_MINILM),
    "vit": lambda: classifier(transformers.ViTConfig(num_labels=1000)),
    "gpt2": Decoder,
}
DEFAULT_MODELS = ("bert-base", "resnet-50", "minilm")


def export(name: str, path: Path) -> list[str]:
    """Returns its profiles."""
    torch.manual_seed(0)
    module = with_random_weights(MODELS[name]()).half()
    batch, length = torch.export.Dim("batch", min=1, max=max(BATCHES)), torch.export.Dim("length", min=1, max=512)
    if isinstance(module, Logits):
        example, axes, profile = (torch.zeros(2, 3, 224, 224).half(),), {0: batch}, "pixel_values={}x3x224x224"
    else:
        example = tuple(
            torch.ones(2, TOKENS, dtype=torch.int64) for _ in range(2 if isinstance(module, Encoder) else 1)
        )
        axes, profile = {0: batch, 1: length}, f"input_ids={{}}x{TOKENS}"
    torch.export.save(torch.export.export(module, example, dynamic_shapes=[axes] * len(example)), path)
    return [profile.format(size) for size in BATCHES]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}; the first three by default")
    parser.add_argument("--gpu", default="h100")
    parser.add_argument("--log", help="a tuning log")
    parser.add_argument("--no-kernels", action="store_true", help="pack only the models")
    parser.add_argument("-o", "--output", type=Path, default=Path("pack.pyz"))
    args = parser.parse_args()
    if strangers := set(args.names) - set(MODELS):
        parser.error(f"unknown model {strangers.pop()!r}. Choose from: {', '.join(MODELS)}.")
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, f"{name}.pt2") for name in args.names or DEFAULT_MODELS}
        profiles = dict.fromkeys(profile for name, path in paths.items() for profile in export(name, path))
        status = tcsched_command(
            [
                "pack",
                *([] if args.no_kernels else suites_for(resolve_gpu(args.gpu))),
                *(f"--model={path}" for path in paths.values()),
                *(f"--profile={profile}" for profile in profiles),
                *([f"--log={args.log}"] if args.log else []),
                f"--gpu={args.gpu}",
                f"--output={args.output}",
            ]
        )
    return status or int(args.output.stat().st_size > MOST_BYTES)


if __name__ == "__main__":
    sys.exit(main())
