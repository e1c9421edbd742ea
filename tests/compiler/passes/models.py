"""Small Relax models, and ways to run them."""

import tempfile
from pathlib import Path

import numpy as np
import tvm
from tvm import relax

import tcsched
from tcsched._compiler.check.references import execute
from tcsched._compiler.graph.rewrite import rewrite
from tcsched._compiler.partition.sites import find_sites
from tcsched._compiler.passes import prepare, run_stages
from tcsched._cuda.gpus import GPUS

A100 = GPUS["a100"]
op, nn = relax.op, relax.op.nn


def model(body, *inputs, names=None):
    """`inputs` are arrays, or (shape, dtype) pairs in which a string is a dynamic axis."""
    axes = {}
    types = [(each.shape, str(each.dtype)) if isinstance(each, np.ndarray) else each for each in inputs]
    params = [
        relax.Var(name, relax.TensorType([_axis(size, axes) for size in shape], dtype))
        for name, (shape, dtype) in zip(names or "xyzuvwrst", types, strict=False)
    ]
    builder = relax.BlockBuilder()
    with builder.function("main", params):
        with builder.dataflow():
            result = builder.emit_output(body(*params))
        builder.emit_func_output(result)
    return builder.get()


def _axis(size, axes):
    return axes.setdefault(size, tvm.tirx.Var(size, "int64")) if isinstance(size, str) else size


def named(expr):
    """Bind an expression, so that it can be used twice."""
    return relax.BlockBuilder.current().emit(expr)


def const(value, dtype=None):
    return relax.const(np.asarray(value, dtype), dtype or str(np.asarray(value).dtype))


def reals(*shape, dtype="float16", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def integers(*shape, dtype="float16", seed=0, limit=2):
    return np.random.default_rng([seed, *shape]).integers(-limit, limit + 1, shape).astype(dtype)


def workloads(mod):
    return [str(workload) for site in find_sites(prepare(mod), A100)[1] for workload in site.workloads]


def operators(mod):
    found = []
    relax.analysis.post_order_visit(
        mod["main"].body,
        lambda e: found.append(e.op.name.removeprefix("relax.")) if isinstance(e, relax.Call) else None,
    )
    return found


def on_cpu(mod, *arrays):
    """By stock TVM, with none of our rewrites."""
    return execute(tvm.compile(mod, "llvm"), tvm.cpu(), list(arrays))


def in_emulator(mod, *arrays):
    """By the library that it is compiled to."""
    with tempfile.TemporaryDirectory() as folder:
        compiled = tcsched.compile(mod, "a100", Path(folder, "model.so"))
        with tcsched.load(compiled.path, device="emulator") as loaded:
            return list(loaded(dict(zip(loaded.inputs, arrays, strict=True))).values())


def fused(mod):
    """The module with a call in place of each workload, to see which operators are left. It cannot be run."""
    mod, sites = find_sites(prepare(mod), A100)
    matches = {site.match.result: site.match for site in sites if not site.declined}

    def call(_graph, var, _value):
        return relax.call_dps_packed("kernel", list(matches[var].inputs), var.ty) if var in matches else None

    return run_stages(rewrite(mod, call), "weights")
