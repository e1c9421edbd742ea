"""Small float32 models with a fault for float16 planted at a seeded layer, and running the command on them."""

import json
import shlex
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import torch
import tvm
from onnx import TensorProto, helper, numpy_helper
from torch import nn
from tvm import relax

from tcsched._tools.cli.main import main

WIDTH = 16


@dataclass
class Planted:
    file: str
    layer: str  # at fault
    cause: str
    options: list[str] = field(default_factory=list)


def weights_of_mlp(depth, faults, seed=0):
    """`faults` has a kind for some layers. The layer after each undoes its scale, so the outputs stay ordinary."""
    generator = np.random.default_rng(seed)
    weights = [generator.standard_normal((WIDTH, WIDTH)) * (2 / WIDTH) ** 0.5 for _ in range(depth)]
    biases = [np.zeros(WIDTH) for _ in range(depth)]
    for at, kind in faults.items():
        if kind == "cancellation":  # every input of this layer is near 300, and its bias takes that away again
            biases[at - 1] += 300
            biases[at] -= 300 * weights[at].sum(0)
            continue
        scale = {"overflow": 6e4 / abs(weights[at]).max(), "near": 1e4, "underflow": 1e-7}[kind]
        weights[at] *= scale
        weights[at + 1] *= min(1 / scale, 1e4) if kind == "underflow" else 100 / scale
        if kind != "underflow" and at + 2 < depth:
            weights[at + 2] /= 100
        elif at + 2 < depth:
            weights[at + 2] *= 1e3
    return [each.astype("float32") for each in weights], [each.astype("float32") for each in biases]


def save_onnx(path, nodes, weights, inputs, outputs=("y",), dtype=TensorProto.FLOAT, opset=17):
    graph = helper.make_graph(
        nodes,
        "net",
        [helper.make_tensor_value_info(name, dtype, shape) for name, shape in inputs.items()],
        [helper.make_tensor_value_info(name, dtype, None) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9), path)


def mlp_nodes(weights, biases, names, x="x", y="y"):
    nodes, arrays = [], {}
    for at, (weight, bias, name) in enumerate(zip(weights, biases, names, strict=True)):
        is_last = at == len(names) - 1
        arrays |= {f"w{at}": weight, f"b{at}": bias}
        nodes.append(helper.make_node("Gemm", [x, f"w{at}", f"b{at}"], [y if is_last else f"h{at}"], name))
        if not is_last:
            nodes.append(helper.make_node("Relu", [f"h{at}"], [x := f"a{at}"], name and f"relu{at}"))
    return nodes, arrays


def save_mlp(faults, depth=5, names=None, rows=8, seed=0, opset=17):
    names = names or [f"fc{at}" for at in range(depth)]
    nodes, arrays = mlp_nodes(*weights_of_mlp(depth, faults, seed), names)
    save_onnx("net.onnx", nodes, arrays, {"x": [rows, WIDTH]}, opset=opset)


def onnx_mlp(seed):
    """Its nodes have no names, its batch is dynamic, and its weights are apart."""
    at = int(np.random.default_rng(seed).integers(4))
    save_mlp({at: "overflow"}, depth=6, names=[""] * 6, rows="n", seed=seed)
    return Planted("net.onnx", f"h{at}", "overflow", ["--shape", f"x=4..64x{WIDTH}", "--weights", "w.safetensors"])


def onnx_cancellation(seed):
    at = int(np.random.default_rng(seed).integers(1, 5))
    save_mlp({at: "cancellation"}, seed=seed)
    return Planted("net.onnx", f"fc{at}", "rounding")


def relax_underflow(seed):
    at = int(np.random.default_rng(seed).integers(3))
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((8, WIDTH), "float32"))
    with builder.function("main", [x]):
        with builder.dataflow():
            y = x
            for number, weight in enumerate(weights_of_mlp(5, {at: "underflow"}, seed)[0]):
                y = builder.emit(relax.op.matmul(y, relax.const(weight)), f"dense{number}_out")
                y = builder.emit(relax.op.nn.relu(y), f"relu{number}_out")
            y = builder.emit_output(y)
        builder.emit_func_output(y)
    Path("net.json").write_text(tvm.ir.save_json(builder.get()))
    return Planted("net.json", f"dense{at}_out", "rounding")


def save_program(module, *example, dynamic=None):
    torch.export.save(torch.export.export(module.eval(), example, dynamic_shapes=dynamic), "net.pt2")


def torch_convnet(seed):
    """Each batch norm is folded into its convolution."""
    torch.manual_seed(seed)
    at = int(np.random.default_rng(seed).integers(3))
    blocks = [nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(4)]
    weight, following = blocks[at][0].weight.data, blocks[at + 1][0].weight.data
    scale = 6e4 / weight.abs().max()
    weight *= scale
    following *= 1e3 / scale
    save_program(nn.Sequential(*blocks), torch.zeros(1, 8, 6, 6))
    return Planted("net.pt2", f"{at}.0/convolution{f'_{at}' * bool(at)}", "overflow")


class Block(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.q, self.k, self.v, self.out, self.gate, self.up, self.down = (nn.Linear(width, width) for _ in range(7))
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x):
        normed = self.first_norm(x)
        q, k, v = (each(normed).unflatten(-1, (2, -1)).transpose(1, 2) for each in (self.q, self.k, self.v))
        x = x + self.out(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        normed = self.second_norm(x)
        return x + self.down(nn.functional.silu(self.gate(normed)) * self.up(normed))


def transformer(seed):
    """And the module whose result overflows: a projection that is merged with others, or a gate's factor."""
    torch.manual_seed(seed)
    net, at = nn.Sequential(Block(), Block()), int(np.random.default_rng(seed).integers(2))
    name, reader = [("v", "out"), ("up", "down")][seed % 2]
    getattr(net[at], name).weight.data *= 3e5
    getattr(net[at], reader).weight.data /= 1e3
    return net, at, name


def torch_transformer(seed):
    net, at, name = transformer(seed)
    save_program(net, torch.zeros(2, 8, 32), dynamic=({1: torch.export.Dim("tokens", min=2, max=64)},))
    number = 7 * at + {"v": 2, "up": 5}[name]
    return Planted("net.pt2", f"{at}.{name}/linear_{number}", "overflow")


def onnx_transformer(seed):
    """Its attention is written out, with a scale on the queries and on the keys."""
    net, at, name = transformer(seed)
    torch.onnx.export(net.eval(), (torch.zeros(1, 8, 32),), "net.onnx", dynamo=False, opset_version=17)
    return Planted("net.onnx", f"/{at}/{name}/MatMul", "overflow")


MODELS = [onnx_mlp, onnx_cancellation, relax_underflow, torch_convnet, torch_transformer, onnx_transformer]


def run(capsys, *words):
    """The status, the report, and what went to standard error."""
    status = main(list(words))
    out, err = capsys.readouterr()
    return status, json.loads(out), err


def check(capsys, file, *options):
    return run(capsys, "compile", file, "--gpu", "a100", "--check", "--json", *options)


def follow_advice(capsys, error):
    """Run the command that the message ends with."""
    program, *words = shlex.split(error.splitlines()[-1])
    assert program == "tcsched"
    return run(capsys, *words)
