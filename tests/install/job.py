"""What each environment must do. `python job.py 13 12` builds a kernel of every template with each of these versions of
CUDA, and then a model, and compares them all with NumPy in the emulator. It prints each NVRTC's version.
"""

import json
import re
import sys

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tcsched
from tcsched._cuda.fatbin import fatbin
from tcsched._cuda.gpus import resolve_gpu
from tcsched._cuda.nvrtc import compiler_version, supports
from tcsched._kernels.templates.registry import TEMPLATES
from tcsched._runtime.check import check_kernel

WORKLOADS = {
    "wmma": ("dense:m=40,n=24,k=64,epilogue=bias+gelu", "t4"),
    "mma": ("conv2d:n=1,h=9,w=9,ci=32,co=32,kernel=3,pad=1,dtype=int8,epilogue=bias+requantize", "a100"),
    "mma_packed": ("dense:m=5,n=72,k=256,weight_dtype=uint4,block=32,zero_point=packed", "a100"),
    "wgmma": ("dense:m=136,n=72,k=256,epilogue=bias+relu", "h100"),
    "tcgen05": ("dense:m=136,n=72,k=256", "b200"),
    "grouped": ("conv2d:n=1,h=6,w=6,ci=32,co=32,groups=8,kernel=3,pad=1", "a100"),
    "flash": ("attention:b=1,heads=2,seq_q=40,seq_kv=72,head_dim=64", "a100"),
    "flash_wgmma": ("attention:b=1,heads=2,seq_q=40,seq_kv=72,head_dim=64", "h100"),
    "flash_tcgen05": ("attention:b=1,heads=2,seq_q=40,seq_kv=72,head_dim=64", "b200"),
}


def check_templates(cuda):
    checked = []
    for template in TEMPLATES:
        spec, gpu = WORKLOADS[template]
        if not supports(cuda, resolve_gpu(gpu).arch):
            continue
        kernel = tcsched.build(spec, gpu, {"template": template}, cuda=cuda)
        assert (kernel.resources.defect, check_kernel(kernel, "emulator").failure) == (None, None), template
        assert re.search(r", V([\d.]+)", kernel.ptx)[1] == compiler_version(cuda)
        assert kernel.cubin in fatbin(kernel.ptx, kernel.cubin, kernel.arch)
        checked.append(template)
    return {"nvrtc": compiler_version(cuda), "unchecked": sorted(set(TEMPLATES) - set(checked))}


def check_model():
    """The matmul is on tensor cores, and the sum is a fallback kernel."""
    generator = np.random.default_rng(0)
    x, weight = (generator.integers(-2, 3, shape).astype(np.float16) for shape in ((24, 64), (64, 48)))
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["product"]),
        helper.make_node("ReduceSum", ["product", "a"], ["y"]),
    ]
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT16, [24, n])] for name, n in (("x", 64), ("y", 1))
    ]
    constants = [numpy_helper.from_array(weight, "w"), numpy_helper.from_array(np.array([1]), "a")]
    graph = helper.make_graph(nodes, "layer", *ends, constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), "layer.onnx")
    assert tcsched.compile("layer.onnx", "a100", "layer.so").report["tensor_core_share"] == 1
    with tcsched.load("layer.so", "emulator") as model:
        np.testing.assert_array_equal(model({"x": x})["y"], (x.astype(int) @ weight.astype(int)).sum(1, keepdims=True))


if __name__ == "__main__":
    report = {cuda: check_templates(int(cuda)) for cuda in sys.argv[1:]}
    check_model()
    print(json.dumps(report))
