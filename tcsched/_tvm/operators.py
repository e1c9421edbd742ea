"""Adding an operator to Relax from Python."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax

from tcsched._tvm.aliases import Expr


def define_operator(
    name: str,
    result_type: Callable[[Expr], Any] = lambda call: call.ty_args[0],
    definition: Callable[[relax.BlockBuilder, Expr], Expr] | None = None,
) -> None:
    """`relax.NAME`, which is pure. `LegalizeOps` replaces a call by its `definition` in other operators, if any."""
    attributes = {
        "FPurity": True,
        "RequiresArgumentShapes": False,
        "FInferType": lambda call, _builder: result_type(call),
    }
    if definition:
        attributes["FLegalize"] = definition
    for key, value in attributes.items():
        tvm.ir.register_op_attr(f"relax.{name}", key, value)
