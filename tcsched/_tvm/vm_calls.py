"""Relax for the virtual machine alone, whose arguments are of any type."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import relax

from tcsched._tvm.aliases import Expr
from tcsched._tvm.relax_nodes import untyped_name


def call_builtin(name: str, *args: Expr, result: Any = None) -> Expr:
    """Of a function of the runtime or of the library."""
    return relax.Call(relax.ExternFunc(name), args, ty_args=[relax.AnyType() if result is None else result])


def call_function(function: Expr, *args: Expr, result: Any = None) -> Expr:
    """Of a function of the module. A plain call would have its arguments' types checked by every later pass."""
    kind = relax.AnyType() if result is None else result
    return relax.op.call_builtin_with_ctx("vm.builtin.invoke_closure", relax.Tuple([function, *args]), ty_args=[kind])


def untyped_function(symbol: str, params: Sequence[Expr], body: Callable[[Expr], Expr]) -> tuple[Expr, relax.Function]:
    """With its name, which `body` is given so that it may call itself."""
    name = untyped_name(symbol)
    sequence = relax.BlockBuilder().normalize(relax.SeqExpr([], body(name)))
    function = relax.Function(params, sequence, relax.AnyType(), is_pure=False)
    return name, function.with_attr("global_symbol", symbol)
