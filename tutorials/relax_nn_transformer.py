"""Tune a `relax.frontend.nn` transformer with `prefill` and `decode`, build it by `tvm.compile`, and generate tokens.

Without a GPU, the script runs again on the mock driver, where kernels run on the CPU and the log holds estimates.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn import op

import tcsched

VOCABULARY, WIDTH, HEADS, HEAD_SIZE, HIDDEN, LAYERS, MOST_TOKENS = 256, 128, 2, 64, 256, 2, 32


class Layer(nn.Module):
    def __init__(self) -> None:
        self.attention_norm, self.mlp_norm = (nn.RMSNorm(WIDTH, -1, bias=False) for _ in range(2))
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)
        self.keys, self.values = (nn.KVCache(MOST_TOKENS, [HEADS, HEAD_SIZE]) for _ in range(2))

    def forward(self, x: nn.Tensor, length: tirx.Var, is_causal: bool) -> nn.Tensor:
        normed = self.attention_norm(x)
        self.keys.append(op.reshape(self.k(normed), [-1, HEADS, HEAD_SIZE]))
        self.values.append(op.reshape(self.v(normed), [-1, HEADS, HEAD_SIZE]))
        q, k, v = (
            op.reshape(each, [1, each.shape[0], HEADS, HEAD_SIZE])
            for each in (self.q(normed), self.keys.view(length), self.values.view(length))
        )
        x = x + self.o(op.reshape(op.scaled_dot_product_attention(q, k, v, is_causal=is_causal), x.shape))
        normed = self.mlp_norm(x)
        return x + self.down(op.silu(self.gate(normed)) * self.up(normed))


class Transformer(nn.Module):
    def __init__(self) -> None:
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList([Layer() for _ in range(LAYERS)])
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def logits(self, tokens: nn.Tensor, length: tirx.Var, is_causal: bool) -> nn.Tensor:
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, length, is_causal)
        return self.head(x)

    def prefill(self, prompt: nn.Tensor) -> nn.Tensor:
        return self.logits(prompt, prompt.shape[0], is_causal=True)

    def decode(self, token: nn.Tensor, past: tirx.Var) -> nn.Tensor:
        return self.logits(token, past + 1, is_causal=False)


def export() -> tuple[tvm.IRModule, dict[str, np.ndarray]]:
    """The module, and seeded values for its parameters."""
    model = Transformer()
    model.to("float16")
    packed = {"$": {"param_mode": "packed", "effect_mode": "packed"}}
    mod, parameters = model.export_tvm(
        {
            "prefill": {"prompt": nn.spec.Tensor(["prompt_length"], "int32"), **packed},
            "decode": {"token": nn.spec.Tensor([1], "int32"), "past": int, **packed},
        }
    )
    generator = np.random.default_rng(0)
    draw = {1: lambda shape: generator.uniform(0.5, 1.5, shape), 2: lambda shape: generator.normal(0, 0.1, shape)}
    return mod, {name: draw[each.ndim](each.shape).astype("float16") for name, each in parameters}


def logits_in_numpy(weights: dict[str, np.ndarray], tokens: list[int]) -> np.ndarray:
    def apply(name: str, x: np.ndarray) -> np.ndarray:
        weight = weights[f"{name}.weight"].astype("float64")
        return x @ weight.T if weight.ndim == 2 else x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * weight

    x = weights["embedding.weight"][tokens].astype("float64")
    for layer in (f"layers.{number}." for number in range(LAYERS)):
        normed = apply(layer + "attention_norm", x)
        q, k, v = (apply(layer + name, normed).reshape(-1, HEADS, HEAD_SIZE).swapaxes(0, 1) for name in "qkv")
        scores = np.tril(np.exp(q @ k.swapaxes(1, 2) / np.sqrt(HEAD_SIZE)))
        x = x + apply(layer + "o", (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(x.shape))
        normed = apply(layer + "mlp_norm", x)
        gate = apply(layer + "gate", normed)
        x = x + apply(layer + "down", gate / (1 + np.exp(-gate)) * apply(layer + "up", normed))
    return apply("head", x)


def main() -> None:
    gpu, target = "a100", tvm.target.Target("nvidia/nvidia-a100")
    if not tvm.cuda().exist:
        sys.exit(subprocess.call([sys.executable, __file__], env=tcsched.emulator.mock_driver_environment(gpu)))
    device = tvm.cuda()
    if device.compute_version != "8.0":
        gpu, target = "local", tvm.target.Target.from_device(device)
    mod, weights = export()
    prompt = [5, 17, 99, 3, 200, 42, 7, 1]

    # 1. Tune and build with the same options. A profile names the parameters of any of the functions.
    options = {"profiles": [{"prompt": (len(prompt),)}, {"past": 16}], "weights_apart": True}
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "tuned.jsonl")
        tcsched.tune(mod, gpu, log, trials=1, **options)
        pipeline = tcsched.pipeline(log, gpu, **options)
        executable = tvm.compile(mod, target, relax_pipeline=pipeline)
    report = pipeline.report
    print(f"{report['tensor_core_share']:.0%} of the multiply-accumulates are on tensor cores. Log: {report['log']}")
    print({name: report["functions"][name]["launches"] for name in ("prefill", "decode")}, "launches")
    assert report["tensor_core_share"] == 1 and report["log"]["misses"] == 0

    # 2. Q, K and V are merged once, here, and so are gate and up. Both functions take the result.
    vm = relax.VirtualMachine(executable, device)
    params = vm["transform_params"]([tvm.runtime.tensor(each, device) for each in weights.values()])

    # 3. Read the prompt, then decode greedily. Each step's logits are compared with NumPy's.
    logits, caches = vm["prefill"](tvm.runtime.tensor(np.int32(prompt), device), vm["_initialize_effect"](), params)
    tokens = list(prompt)
    for _ in range(4):
        last = logits.numpy()[-1]
        np.testing.assert_allclose(last, logits_in_numpy(weights, tokens)[-1], atol=0.05)
        token = tvm.runtime.tensor(np.int32([last.argmax()]), device)
        logits, caches = vm["decode"](token, tvm_ffi.Shape([len(tokens)]), caches, params)
        tokens.append(int(last.argmax()))
    print("Generated", tokens[len(prompt) :])


if __name__ == "__main__":
    main()
