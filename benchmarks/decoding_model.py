"""A Llama with seeded weights, as the ONNX graph that onnxruntime-genai's builder exports for CUDA."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

BLOCK = 32  # of int4 weights that share a scale
STATE = {"past_key_values.*": "present.*"}
_PERIOD = 1_000_003  # drawing costs more than copying, so a large weight repeats its values


@dataclass(frozen=True)
class Llama:
    layers: int
    width: int
    hidden: int  # of the feed-forward network
    heads: int
    heads_kv: int
    head_dim: int
    vocabulary: int
    is_tied: bool  # whether the embedding is also the output's weight

    @property
    def cache_bytes_per_key(self) -> int:
        """Of one layer's keys and values."""
        return 2 * self.heads_kv * self.head_dim * 2


class Export:
    """The model, whose inputs are `input_ids`, an `attention_mask` that gives the length, and the caches."""

    def __init__(self, llama: Llama, *, int4: bool, capacity: int) -> None:
        self._llama, self._int4, self._capacity = llama, int4, capacity
        self._generator = np.random.default_rng(0)
        self._nodes: list[onnx.NodeProto] = []
        self._arrays: dict[str, np.ndarray] = {}
        self.weight_bytes: dict[str, int] = {}  # as stored, of each weight that a token reads whole

        head = self._matrix("lm_head", llama.vocabulary, llama.width)
        last = self._op(
            "Sub", self._op("ReduceSum", "attention_mask", self._constant([1]), keepdims=0), self._constant(1)
        )
        total = self._op("Gather", self._op("Shape", "attention_mask"), self._constant(1))
        lengths = [self._op("Cast", each, to=TensorProto.INT32) for each in (last, total)]
        angles = np.arange(capacity)[:, None] * 500_000.0 ** -np.linspace(0, 1, llama.head_dim // 2, endpoint=False)
        tables = [self._constant(each(angles), "float16") for each in (np.cos, np.sin)]

        stream, update = self._embedded(head), None
        for layer in range(llama.layers):
            normalized, stream = self._norm(f"layers.{layer}.input_norm", stream, update)
            update = self._attention(layer, normalized, [*lengths, *tables])
            normalized, stream = self._norm(f"layers.{layer}.attention_norm", stream, update)
            update = self._feed_forward(f"layers.{layer}", normalized)
        self._nodes.append(
            helper.make_node("Identity", [self._times(self._norm("norm", stream, update)[0], head)], ["logits"])
        )

    def model(self, batch: int | str = 1) -> onnx.ModelProto:
        llama = self._llama
        caches = [f"{layer}.{kind}" for layer in range(llama.layers) for kind in ("key", "value")]

        def halves(name: str, *shape: int | str) -> onnx.ValueInfoProto:
            return helper.make_tensor_value_info(name, TensorProto.FLOAT16, shape)

        inputs = [
            helper.make_tensor_value_info("input_ids", TensorProto.INT64, [batch, "new"]),
            helper.make_tensor_value_info("attention_mask", TensorProto.INT64, [batch, self._capacity]),
            *(
                halves(f"past_key_values.{each}", batch, llama.heads_kv, self._capacity, llama.head_dim)
                for each in caches
            ),
        ]
        outputs = [
            halves("logits", batch, "new", llama.vocabulary),
            *(halves(f"present.{each}", batch, llama.heads_kv, self._capacity, llama.head_dim) for each in caches),
        ]
        versions = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(
            helper.make_graph(self._nodes, "llama", inputs, outputs), opset_imports=versions, ir_version=10
        )
        for name, array in self._arrays.items():
            model.graph.initializer.append(numpy_helper.from_array(array, name))
        return model

    def _embedded(self, head: list[str]) -> str:
        llama = self._llama
        if not llama.is_tied:
            return self._op(
                "Gather", self._constant(self._drawn(llama.vocabulary, llama.width), "float16"), "input_ids"
            )
        if not self._int4:
            return self._op("Gather", head[0], "input_ids")
        rows = self._op("Reshape", head[0], self._constant([llama.vocabulary, llama.width // 2]))
        attributes = {"bits": 4, "block_size": BLOCK, "gather_axis": 0, "quantize_axis": 1}
        return self._op("GatherBlockQuantized", rows, "input_ids", head[1], domain="com.microsoft", **attributes)

    def _norm(self, name: str, stream: str, update: str | None) -> tuple[str, str]:
        """Of the residual stream plus the update. With it comes that sum."""
        weight = self._weight(name, 1 + self._drawn(1, self._llama.width)[0])
        if update is None:
            return self._op("SimplifiedLayerNormalization", stream, weight, epsilon=1e-5, axis=-1, stash_type=1), stream
        outputs = [f"{name}.normalized", "", "", f"{name}.sum"]
        inputs, kind = [stream, update, weight], "SkipSimplifiedLayerNormalization"
        self._nodes.append(helper.make_node(kind, inputs, outputs, domain="com.microsoft", epsilon=1e-5))
        return outputs[0], outputs[-1]

    def _attention(self, layer: int, x: str, lengths_and_tables: list[str]) -> str:
        llama, name = self._llama, f"layers.{layer}"
        qkv = self._times(
            x, self._matrix(f"{name}.qkv", (llama.heads + 2 * llama.heads_kv) * llama.head_dim, llama.width)
        )
        past, present = (
            [f"{time}.{layer}.{kind}" for kind in ("key", "value")] for time in ("past_key_values", "present")
        )
        node = helper.make_node(
            "GroupQueryAttention",
            [qkv, "", "", *past, *lengths_and_tables],
            [f"{name}.attended", *present],
            domain="com.microsoft",
            num_heads=llama.heads,
            kv_num_heads=llama.heads_kv,
            do_rotary=1,
        )
        self._nodes.append(node)
        return self._times(node.output[0], self._matrix(f"{name}.out", llama.width, llama.heads * llama.head_dim))

    def _feed_forward(self, name: str, x: str) -> str:
        llama = self._llama
        gate, up = (
            self._times(x, self._matrix(f"{name}.{each}", llama.hidden, llama.width)) for each in ("gate", "up")
        )
        hidden = self._op("Mul", self._op("Mul", gate, self._op("Sigmoid", gate)), up)
        return self._times(hidden, self._matrix(f"{name}.down", llama.width, llama.hidden))

    def _matrix(self, name: str, n: int, k: int) -> list[str]:
        """The names of its tensors. It keeps the size of what it multiplies."""
        if not self._int4:
            return [self._weight(name, self._drawn(n, k))]
        packed = np.resize(self._generator.integers(256, size=_PERIOD, dtype=np.uint8), (n, k // BLOCK, BLOCK // 2))
        scales = np.resize((self._generator.uniform(0.1, 0.3, _PERIOD) / k**0.5).astype(np.float16), (n, k // BLOCK))
        return [self._weight(name, packed), self._weight(f"{name}.scales", scales)]

    def _times(self, x: str, matrix: list[str]) -> str:
        if not self._int4:
            return self._op("MatMul", x, self._op("Transpose", matrix[0]))
        n, blocks = self._arrays[matrix[1]].shape
        return self._op(
            "MatMulNBits", x, *matrix, domain="com.microsoft", K=blocks * BLOCK, N=n, bits=4, block_size=BLOCK
        )

    def _drawn(self, n: int, k: int) -> np.ndarray:
        return np.resize((self._generator.standard_normal(min(n * k, _PERIOD)) / k**0.5).astype(np.float16), (n, k))

    def _weight(self, name: str, array: np.ndarray) -> str:
        self._arrays[name], self.weight_bytes[name] = array, array.nbytes
        return name

    def _constant(self, value: Any, dtype: str = "int64") -> str:
        self._arrays[name := f"constant{len(self._arrays)}"] = np.asarray(value, dtype)
        return name

    def _op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        self._nodes.append(helper.make_node(kind, inputs, [name := f"{kind}{len(self._nodes)}"], **attributes))
        return name
