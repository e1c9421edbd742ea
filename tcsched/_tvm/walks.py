"""Finding and replacing the nodes of an expression or a statement, without a visitor class."""

from collections.abc import Mapping
from typing import Any

import tvm
import tvm_ffi

from tcsched._tvm.aliases import PrimExpr, Var


def nodes_in(root: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, found.append), order="post")
    return found


def substituted(root: Any, values: Mapping[Var, PrimExpr]) -> Any:
    """`root`, with these values in the place of their variables."""
    return tvm_ffi.structural_map(root, (tvm.ir.Var, lambda var: values.get(var, var)), order="post")
