"""Attention is one operator from the first passes on, and only one that is declined is decomposed."""

import numpy as np
import pytest
import tvm

from tcsched._compiler.frontend.load import load_model
from tcsched._compiler.graph.layers import bindings_of, label_of, layers_of
from tcsched._compiler.partition.sites import find_sites
from tcsched._compiler.passes import prepare
from tcsched._cuda.gpus import GPUS
from tests.compiler.frontend.support import Net, operators
from tests.compiler.passes.models import const, model, named, nn, on_cpu, op, reals

Q, K, V, MASK = (reals(2, 2, 8, 8, seed=seed) for seed in range(4))


def written_out(q, k, v, mask):
    scores = (op.matmul(q, k) - mask) / const(3, "float16")
    scores = op.where(op.less(mask, const(-1, "float16")), const(-9, "float16"), scores)
    return op.matmul(op.astype(nn.softmax(op.astype(scores, "float32")), "float16"), v)


@pytest.mark.parametrize("body", [written_out, lambda q, k, v, mask: nn.attention_bias(q, k, v, mask)])
@pytest.mark.parametrize(("gpu", "left"), [("a100", ["attention"]), ("t4", ["matmul", "nn.softmax", "matmul"])])
def test_it_is_decomposed_only_where_it_is_declined(body, gpu, left):
    def kept(mod):
        return [name for name in operators(mod) if name in ("attention", "matmul", "nn.softmax")]

    prepared = prepare(model(body, *[((2, 8, 8, 8), "float16")] * 4))
    assert kept(prepared) == ["attention"]
    assert kept(find_sites(prepared, GPUS[gpu])[0]) == left


def test_a_declined_one_has_the_models_own_steps_and_roundings():
    mod = model(written_out, Q, K, V, MASK)
    decomposed, _ = find_sites(prepare(mod), GPUS["t4"])
    assert sorted(operators(decomposed)) == sorted(operators(mod))
    for other in (decomposed, prepare(mod)):  # TVM's own pipeline decomposes the second
        np.testing.assert_array_equal(on_cpu(other, Q, K, V, MASK)[0], on_cpu(mod, Q, K, V, MASK)[0])


def test_a_declined_one_keeps_its_layers():
    net = Net()
    q, k, v = (net.input(name, np.float32(Q)) for name in "qkv")
    result = net.op("MatMul", net.op("Softmax", net.op("MatMul", q, k, name="scores"), name="softmax"), v, name="sum")
    mod, _ = find_sites(prepare(load_model(net.model(result))), GPUS["a100"])
    calls = [binding.var for binding in bindings_of(mod["main"]) if isinstance(binding.value, tvm.ir.Call)]
    assert [layers_of(mod)[label_of(var)].name for var in calls] == ["scores", "softmax", "sum"]


def test_the_cast_keeps_a_mask_in_float32_though_a_gemm_makes_it():
    def body(q, k, v):
        mask = named(op.matmul(v, const(np.float32(K[0, 0]))))
        return op.matmul(nn.softmax(op.matmul(q, k) + mask), v)

    _, sites = find_sites(prepare(load_model(model(body, *map(np.float32, (Q, K, V))), cast="float16")), GPUS["a100"])
    assert [(site.workloads[0].out, site.declined) for site in sites] == [("float32", None)] * 2
    assert sites[1].workloads[0].mask == "float32"


def test_quantized_queries_and_keys_of_an_imported_operator_are_multiplied_in_int8():
    net = Net(opset=23)
    q, k = (net.op("DequantizeLinear", net.input(name, np.int8(Q * 20)), np.float32(0.05)) for name in "qk")
    mod = load_model(net.model(net.op("Attention", q, k, net.input("v", np.float32(V)))))
    on_tensor_cores = [site for site in find_sites(prepare(mod), GPUS["a100"])[1] if not site.declined]
    assert [site.workloads[0].dtype for site in on_tensor_cores] == ["int8"]
