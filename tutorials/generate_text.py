"""Generate text with SmolLM2 in float16, from transformers' static cache, which the loaded model keeps on the GPU.

    pip install '.[torch]' 'transformers>=5.27'
    python tutorials/generate_text.py "Why is the sky blue?"

It downloads the model (270 MB). Without a GPU it runs in the emulator, which takes seconds for each token.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tvm

import tcsched

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_TOKENS = 512


def load_pretrained(layers: int | None = None) -> Any:
    import transformers

    fewer = {"num_hidden_layers": layers} if layers else {}
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float16", **fewer).eval()


def export(pretrained: Any) -> Any:
    """One program reads the prompt and decodes: new tokens in, and the last one's logits out."""
    import torch
    import transformers

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.lm, config = pretrained, pretrained.config
            self.cache = transformers.StaticCache(config=config, max_cache_len=MOST_TOKENS)
            # SmolLM2 has no sliding window. Where a model has, its cache counts in Python, which no export can follow.
            self.cache.layers = [transformers.StaticLayer(MOST_TOKENS) for _ in self.cache.layers]
            self.cache.early_initialization(1, config.num_key_value_heads, config.head_dim, pretrained.dtype, "cpu")

        def forward(self, tokens: torch.Tensor) -> torch.Tensor:
            return self.lm(tokens, cache=self.cache, logits_to_keep=1).logits

    new = torch.export.Dim("new", min=1, max=MOST_TOKENS - 1)
    return torch.export.export(Step(), (torch.zeros(1, 7, dtype=torch.int64),), dynamic_shapes=({1: new},))


def generate(model: Any, prompt: list[int], count: int) -> Iterator[int]:
    """The most likely next token, `count` times. Only tokens go to the GPU, and only logits come back."""
    model.reset()  # forget any earlier text
    tokens = prompt
    for _ in range(count):
        logits = model({"tokens": np.array([tokens])})["output"]
        tokens = [int(logits.argmax())]
        yield tokens[0]


def chat_prompt(question: str) -> tuple[Any, list[int]]:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    messages = [{"role": "user", "content": question}]
    return tokenizer, tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=16, help="how many to generate at most")
    parser.add_argument("--layers", type=int, help="keep only so many of the 30 layers: quick, but gibberish")
    args = parser.parse_args()
    tokenizer, prompt = chat_prompt(args.question)
    if len(prompt) + args.tokens > MOST_TOKENS:
        parser.error(f"the prompt has {len(prompt)} tokens, and with the answer it may have {MOST_TOKENS}.")
    gpu, device = ("local", "gpu") if tvm.cuda().exist else ("a100", "emulator")

    with tempfile.TemporaryDirectory() as folder:
        print("Exporting and compiling...", flush=True)
        compiled = tcsched.compile(export(load_pretrained(args.layers)), gpu, Path(folder, "smollm2.so"))
        print(f"{compiled.report['tensor_core_share']:.1%} of the multiply-accumulates are on tensor cores.")
        answer = []
        with tcsched.load(compiled.path, device) as model:
            for token in generate(model, prompt, args.tokens):
                if token == tokenizer.eos_token_id:
                    break
                answer.append(token)
                print(tokenizer.decode(token), end="", flush=True)
    print(f"\n{len(answer)} tokens, on the {device}.")


if __name__ == "__main__":
    main()
