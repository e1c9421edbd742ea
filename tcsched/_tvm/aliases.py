"""Names for TVM's nodes in annotations. They all mean `Any`, since TVM's Python classes have no usable static types."""

from typing import Any, TypeAlias

Expr: TypeAlias = Any  # a Relax expression
PrimExpr: TypeAlias = Any
Dim: TypeAlias = Any  # an int, or a PrimExpr in a model's dynamic axes
Buffer: TypeAlias = Any
Stmt: TypeAlias = Any
PrimFunc: TypeAlias = Any
Pass: TypeAlias = Any
Target: TypeAlias = Any
RuntimeModule: TypeAlias = Any
Var: TypeAlias = Any
Tensor: TypeAlias = Any  # te.Tensor
Schedule: TypeAlias = Any
BlockRV: TypeAlias = Any
LoopRV: TypeAlias = Any
