"""Runs the SmolLM2 tutorial on the mock driver, counts its copies, and compares its tokens with transformers'.

    python -m benchmarks.serving.generation [--layers 2] [--gpu a100]

It exits 1 if a token differs other than at a tie, if anything but tokens and logits crosses to or from the host, or
if a token takes more than one graph launch and three copies.
"""

import argparse
import itertools
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

import tcsched
from tcsched._runtime.model.manifest import read_manifest
from tcsched.emulator._driver import call_on_mock_driver, driver_counts
from tutorials import generate_text as tutorial

TOKENS, MOST_COPIES = 16, 3
TIE_STEPS = 2  # between two logits, in float16's spacing: each of the two may have been rounded the other way


def generate_and_count(library: Path, prompt: list[int]) -> tuple[list[int], list[Counter[str]]]:
    """The tokens, and the driver's counts after each."""
    with tcsched.load(library) as model:
        steps = [(token, driver_counts()) for token in tutorial.generate(model, prompt, TOKENS)]
    return [token for token, _ in steps], [counts for _, counts in steps]


def shortfalls(pretrained: Any, prompt: list[int], tokens: list[int]) -> list[float]:
    """How far transformers ranks each token below its own choice after the same text, in float16's spacing."""
    import torch

    found, cache, new = [], None, prompt
    for token in tokens:
        with torch.no_grad():
            result = pretrained(torch.tensor([new]), cache=cache, use_cache=True)
        logits, cache, new = result.logits[0, -1].numpy(), result.cache, [token]
        found.append((float(logits.max()) - float(logits[token])) / float(np.spacing(abs(logits.max()))))
    return found


def run(layers: int | None, gpu: str) -> dict[str, Any]:
    pretrained = tutorial.load_pretrained(layers)
    tokenizer, prompt = tutorial.chat_prompt("Why is the sky blue?")
    with tempfile.TemporaryDirectory() as folder:
        compiled = tcsched.compile(tutorial.export(pretrained), gpu, Path(folder, "smollm2.so"))
        tokens, counts = call_on_mock_driver(gpu, generate_and_count, compiled.path, prompt)
        logits = read_manifest(compiled.path).outputs[0]
    decoding, behind = counts[-1] - counts[0], shortfalls(pretrained, prompt, tokens)
    # The first step after the prompt is launched kernel by kernel, and the second is captured.
    replayed = [later - earlier for earlier, later in itertools.pairwise(counts[1:])]
    return {
        "text": tokenizer.decode(tokens),
        "tensor_core_share": compiled.report["tensor_core_share"],
        "tokens_equal": sum(each == 0 for each in behind),
        "worst_shortfall": max(behind),
        "launches_per_token": (counts[1] - counts[0])["kernel_launches"],
        "graph_launches_per_token": sorted({each["graph_launches"] for each in replayed}),
        "most_copies_per_token": max(each["copies"] for each in replayed),
        "graphs_captured": counts[-1]["graph_instantiations"],
        "bytes_to_host_beside_logits": counts[-1]["bytes_to_host"] - TOKENS * 2 * int(np.prod(logits.shape)),
        "bytes_to_device_beside_tokens": decoding["bytes_to_device"] - 8 * (TOKENS - 1),
    }


def passes(figures: dict[str, Any]) -> bool:
    copies = figures["bytes_to_host_beside_logits"], figures["bytes_to_device_beside_tokens"]
    is_one_graph = figures["graph_launches_per_token"] == [1] and figures["graphs_captured"] == 1
    is_lean = copies == (0, 0) and is_one_graph and figures["most_copies_per_token"] <= MOST_COPIES
    return figures["worst_shortfall"] <= TIE_STEPS and is_lean


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--gpu", default="a100")
    figures = run(**vars(parser.parse_args()))
    for name, value in figures.items():
        print(f"{name.replace('_', ' '):32}{value!r}")
    return int(not passes(figures))


if __name__ == "__main__":
    sys.exit(main())
