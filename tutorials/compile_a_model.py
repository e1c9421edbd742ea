"""Compile a small network three ways: as it is, narrowed to float16, and from a tuning log. No GPU is needed.

The network is made here in Relax. An ONNX file, a .pt2 file or an ExportedProgram goes in the same place.
"""

import tempfile
from pathlib import Path

import numpy as np
import tvm
from tvm import relax

import tcsched

generator = np.random.default_rng(0)
w1, b1, w2 = (generator.normal(0, 0.1, shape).astype("float32") for shape in ((96, 256), (256,), (256, 10)))
x = generator.normal(size=(32, 96)).astype("float32")
right = np.maximum(x @ w1 + b1, 0) @ w2

builder = relax.BlockBuilder()
features = relax.Var("features", relax.TensorType(x.shape, "float32"))
with builder.function("main", [features]):
    with builder.dataflow():
        hidden = relax.op.nn.relu(relax.op.matmul(features, relax.const(w1)) + relax.const(b1))
        logits = builder.emit_output(relax.op.matmul(hidden, relax.const(w2)))
    builder.emit_func_output(logits)
network = builder.get()


def show(title: str, report: dict) -> None:
    print(f"\n{title}: {report['tensor_core_share']:.0%} of the multiply-accumulates are on tensor cores")
    for op in report["ops"]:
        print(f"  {op['workload']}\n    {op['implementation']}, {op['origin']}: {op['reason']}")


with tempfile.TemporaryDirectory() as folder:
    library, log = Path(folder, "network.so"), Path(folder, "tuned.jsonl")

    # 1. Tensor cores would round float32 operands, so the matmuls take the fallback. The report says why.
    show("As it is", tcsched.compile(network, "a100", library).report)

    # 2. `cast` allows that rounding. Accumulators are still float32. Bias and relu become the first GEMM's epilogue.
    show("Narrowed", tcsched.compile(network, "a100", library, cast="float16").report)

    # 3. Tuning appends to a log, and compiling reads it. With no GPU here, the records are checked estimates.
    tcsched.tune(network, "a100", log, cast="float16", trials=2)
    compiled = tcsched.compile(network, "a100", library, cast="float16", log=log)
    show("Tuned", compiled.report)
    print("  log:", compiled.report["log"])

    # 4. The emulator runs the library's own PTX. On an A100, leave `device` out.
    (found,) = compiled({"features": x}, device="emulator").values()
    print(f"\nLargest difference from NumPy in float32: {abs(found - right).max():.1e}")
    np.testing.assert_allclose(found, right, atol=5e-3)

# 5. The same pass is a pipeline for tvm.compile.
executable = tvm.compile(network, tvm.target.Target("nvidia/nvidia-a100"), relax_pipeline="tcsched")
print("tvm.compile gave a", type(executable).__name__)
