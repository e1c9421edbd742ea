"""Models with seeded weights of any size, one for each thing that compiling does to a weight."""

import math
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import nn

ROWS, WIDTH, CHANNELS = 16, 1024, 512


class OnnxModel:
    """`name` is one of the methods below. The input is called x, and `x` is a sample of it."""

    def __init__(self, name: str, nbytes: int) -> None:
        self._generator = np.random.default_rng(0)
        self._nodes: list[onnx.NodeProto] = []
        self._weights: dict[str, np.ndarray] = {}
        self.x = self._random((ROWS, WIDTH), "float16", 1)
        self._output = getattr(self, f"_{name}")(nbytes)

    def proto(self, external: Path | None = None) -> onnx.ModelProto:
        """It takes the weights away. With `external`, they are written to that file."""
        x = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(self.x.dtype), self.x.shape)
        graph = helper.make_graph(self._nodes, "large", [x], [onnx.ValueInfoProto(name=self._output)])
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        while self._weights:
            name, array = self._weights.popitem()
            if external is None or array.size < WIDTH:
                model.graph.initializer.append(numpy_helper.from_array(array, name))
                continue
            code = helper.np_dtype_to_tensor_dtype(array.dtype)
            tensor = model.graph.initializer.add(name=name, data_type=code, dims=array.shape, data_location="EXTERNAL")
            content = numpy_helper.from_array(array).raw_data if array.dtype == ml_dtypes.int4 else array.data.cast("B")
            with external.open("ab") as file:
                for key, value in {"location": external.name, "offset": file.tell(), "length": len(content)}.items():
                    tensor.external_data.add(key=key, value=str(value))
                file.write(content)
        return model

    def _layers(self, nbytes: int) -> str:
        """Three products of one input, which are merged, and two more. Some are stored transposed."""
        x = "x"
        for _ in range(math.ceil(nbytes / (11 * WIDTH**2 * 2))):
            q, k, v = (self._op("MatMul", x, self._matrix(WIDTH, WIDTH)) for _ in range(3))
            mixed = self._op("Add", self._op("Mul", q, k), v)
            hidden = self._op("Relu", self._op("Gemm", mixed, self._matrix(4 * WIDTH, WIDTH), transB=1))
            back = self._op("MatMul", hidden, self._op("Transpose", self._matrix(WIDTH, 4 * WIDTH)))
            x = self._op("Tanh", self._op("Add", x, back))
        return x

    def _shared(self, nbytes: int) -> str:
        """Twelve layers with the same two matrices, which are merged."""
        x, side = "x", math.ceil(math.sqrt(nbytes / 4) / 64) * 64
        self.x, weights = self._random((ROWS, side), "float16", 1), [self._matrix(side, side) for _ in range(2)]
        for _ in range(12):
            x = self._op("Tanh", self._op("Mul", *(self._op("MatMul", x, weight) for weight in weights)))
        return x

    def _dense(self, nbytes: int) -> str:
        return self._op("MatMul", "x", self._matrix(WIDTH, _rows(nbytes, 2)))

    def _tied(self, nbytes: int) -> str:
        """One embedding, which is the last layer too."""
        table = self._matrix(rows := _rows(nbytes, 2), WIDTH)
        self.x = np.linspace(0, rows - 1, ROWS, dtype=np.int64)
        return self._op("MatMul", self._op("Gather", table, "x"), self._op("Transpose", table))

    def _convs(self, nbytes: int) -> str:
        """In float32, with batch norms to fold."""
        self.x, x = self._random((1, CHANNELS, 4, 4), "float32", 1), "x"
        for _ in range(math.ceil(nbytes / (9 * CHANNELS**2 * 4))):
            weight = self._weight(self._random((CHANNELS, CHANNELS, 3, 3), "float32", (9 * CHANNELS) ** -0.5))
            norm = (self._weight(mean + self._random((CHANNELS,), "float32", 0.1)) for mean in (1, 0, 0, 1))
            x = self._op("Tanh", self._op("BatchNormalization", self._op("Conv", x, weight, pads=[1] * 4), *norm))
        return x

    def _qdq(self, nbytes: int) -> str:
        """Many int8 matrices between QuantizeLinear and DequantizeLinear."""
        self.x, x, side = self._random((ROWS, 2 * WIDTH), "float32", 1), "x", 2 * WIDTH
        step = self._weight(np.float32(1 / 64)), self._weight(np.uint8(120))
        for _ in range(math.ceil(nbytes / side**2)):
            stored = self._weight(self._generator.integers(-127, 128, (side, side), np.int8))
            weight = self._op("DequantizeLinear", stored, self._weight(np.full(side, 2e-4, np.float32)), axis=1)
            x = self._op("MatMul", self._op("DequantizeLinear", self._op("QuantizeLinear", x, *step), *step), weight)
        return x

    def _uint8(self, nbytes: int) -> str:
        """One matrix with a zero point."""
        self.x = self._generator.integers(0, 256, (ROWS, WIDTH), np.uint8)
        weight = self._weight(self._generator.integers(0, 256, (WIDTH, _rows(nbytes, 1)), np.uint8))
        return self._op("MatMulInteger", "x", weight, self._weight(np.uint8(3)), self._weight(np.uint8(119)))

    def _nbits(self, nbytes: int) -> str:
        """Pairs of 4-bit matrices in the kernel's layout, which are merged."""
        self.x, x, side = self._random((ROWS, 4 * WIDTH), "float16", 1), "x", 4 * WIDTH
        sizes = {"K": side, "N": side, "block_size": 32, "domain": "com.microsoft"}

        def product() -> str:
            integers = self._weight(self._generator.integers(0, 256, (side, side // 32, 16), np.uint8))
            scales = self._weight(self._random((side, side // 32), "float16", 3e-3))
            return self._op("MatMulNBits", x, integers, scales, **sizes)

        for _ in range(math.ceil(nbytes / (side**2 * 9 / 8))):
            x = self._op("Tanh", self._op("Mul", product(), product()))
        return x

    def _int4(self, nbytes: int) -> str:
        """4-bit matrices [k, n] for DequantizeLinear, which are transposed."""
        self.x, x, side = self._random((ROWS, 4 * WIDTH), "float16", 1), "x", 4 * WIDTH
        for _ in range(math.ceil(nbytes / (side**2 * 9 / 16))):
            integers = self._weight(self._generator.integers(-8, 8, (side, side), np.int8).astype(ml_dtypes.int4))
            scales = self._weight(self._random((side // 32, side), "float16", 3e-3))
            weight = self._op("DequantizeLinear", integers, scales, axis=0, block_size=32)
            x = self._op("Tanh", self._op("MatMul", x, weight))
        return x

    def _op(self, op: str, *inputs: str, **attributes: Any) -> str:
        self._nodes.append(helper.make_node(op, inputs, [f"v{len(self._nodes)}"], **attributes))
        return self._nodes[-1].output[0]

    def _matrix(self, rows: int, columns: int) -> str:
        return self._weight(self._random((rows, columns), "float16", 0.3 * WIDTH**-0.5))

    def _weight(self, array: Any) -> str:
        self._weights[name := f"w{len(self._weights)}"] = np.asarray(array)
        return name

    def _random(self, shape: tuple[int, ...], dtype: str, deviation: float) -> np.ndarray:
        levels, array = (np.linspace(-1.7, 1.7, 256) * deviation).astype(dtype), np.empty(shape, dtype)
        for part in np.array_split(array.reshape(-1), array.size // 2**22 + 1):
            part[:] = levels[self._generator.integers(0, 256, part.size, np.uint8)]
        return array


class _Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.tanh(x + self.mlp(self.q(x) * self.k(x) + self.v(x)))


def torch_model(name: str, nbytes: int, dtype_name: str) -> tuple[nn.Module, torch.Tensor]:
    """The like of `layers`, `tied` or `convs`, and an input."""
    dtype: torch.dtype = getattr(torch, dtype_name)
    torch.manual_seed(0)
    if name == "tied":
        rows = _rows(nbytes, dtype.itemsize)
        table, head = nn.Embedding(rows, WIDTH, dtype=dtype), nn.Linear(WIDTH, rows, bias=False, device="meta")
        head.weight = table.weight
        return nn.Sequential(table, head).eval(), torch.arange(ROWS)

    def block() -> nn.Module:
        if name == "layers":
            return _Layer()
        return nn.Sequential(nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1), nn.BatchNorm2d(CHANNELS), nn.Tanh())

    count = math.ceil(nbytes / sum(each.numel() * dtype.itemsize for each in block().parameters()))
    x = torch.randn((ROWS, WIDTH) if name == "layers" else (1, CHANNELS, 4, 4), dtype=dtype)
    return nn.Sequential(*(block().to(dtype) for _ in range(count))).eval(), x


def _rows(nbytes: int, itemsize: int) -> int:
    return math.ceil(nbytes / (WIDTH * itemsize * 64)) * 64
