"""Generate text with SmolLM2 in float16, through `tcsched.load`, with the KV cache staying on the GPU.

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
    """One program reads the prompt and decodes: new tokens and the cache in, logits and the longer cache out."""
    import torch
    import transformers

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.lm = pretrained

        def forward(self, tokens: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, ...]:
            cache = transformers.DynamicCache(config=self.lm.config)
            for layer in range(len(keys)):
                cache.update(keys[layer], values[layer], layer)
            # An axis cannot be empty, so the cache starts with one slot of padding, which the mask hides.
            past, new = keys.shape[3], tokens.shape[1]
            result = self.lm(
                tokens,
                attention_mask=torch.arange(past + new)[None] > 0,
                position_ids=torch.arange(new)[None] + (past - 1),
                cache=cache,
                logits_to_keep=1,
            )
            keys = torch.stack([layer.keys for layer in cache.layers])
            values = torch.stack([layer.values for layer in cache.layers])
            return result.logits, keys, values

    config = pretrained.config
    shape = config.num_hidden_layers, 1, config.num_key_value_heads, 5, config.head_dim
    example = torch.zeros(1, 7, dtype=torch.int64), torch.zeros(shape).half(), torch.zeros(shape).half()
    new, past = (torch.export.Dim(name, min=1, max=MOST_TOKENS) for name in ("new", "past"))
    axes = {1: new}, {3: past}, {3: past}
    return torch.export.export(Step(), example, dynamic_shapes=axes, prefer_deferred_runtime_asserts_over_guards=True)


def generate(library: Path, prompt: list[int], count: int, device: str) -> Iterator[int]:
    """The most likely next token, `count` times. Only tokens go to the GPU, and only logits come back."""
    with tcsched.load(library, device) as model:
        # New results are like the inputs on the GPU. PyTorch's or CuPy's tensors would do as well as TVM's.
        memory = tvm.cpu() if device == "emulator" else tvm.cuda()
        padding = np.zeros([1 if isinstance(axis, str) else axis for axis in model.inputs["keys"].shape], "float16")
        keys = values = tvm.runtime.tensor(padding, memory)
        logits = np.empty(model.outputs["output_0"].shape, "float16")
        tokens = prompt
        for _ in range(count):
            inputs = {"tokens": np.array([tokens]), "keys": keys, "values": values}
            _, keys, values = model(inputs, out={"output_0": logits}).values()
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
        for token in generate(compiled.path, prompt, args.tokens, device):
            if token == tokenizer.eos_token_id:
                break
            answer.append(token)
            print(tokenizer.decode(token), end="", flush=True)
    print(f"\n{len(answer)} tokens, on the {device}.")


if __name__ == "__main__":
    main()
