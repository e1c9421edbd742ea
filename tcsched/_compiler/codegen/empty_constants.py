"""TVM cannot load a library that holds a constant with no elements, so each becomes an allocation of no bytes."""

import tvm
import tvm_ffi
from tvm import relax

from tcsched._compiler.graph.exprs import dims_of, dtype_of, shape_of
from tcsched._compiler.graph.rewrite import relax_functions
from tcsched._tvm.aliases import Expr


def allocate_empty_constants(mod: tvm.IRModule) -> tvm.IRModule:
    def allocated(constant: Expr) -> Expr:
        if 0 not in (shape_of(constant) or ()):
            return constant
        return relax.op.builtin.alloc_tensor(relax.ShapeExpr(dims_of(constant)), dtype_of(constant), 0)

    for name, function in relax_functions(mod).items():
        mod[name] = tvm_ffi.structural_map(function, (tvm.ir.Constant, allocated))
    return relax.transform.Normalize()(mod)
