"""The pass that checks the indices and divisors that a `plain` kernel works out from its tensors' contents."""

import functools

import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx
from tvm.backend.cuda.op import cuda_func_call

from tcsched._compiler.codegen.entry import FLAGS
from tcsched._compiler.compilation import Compilation
from tcsched._compiler.fallback.schedules.plain import launches_in, plain
from tcsched._compiler.graph.checks import BAD_INDEX, ZERO_DIVISOR, error_messages
from tcsched._compiler.graph.exprs import op_name, rebuilt
from tcsched._compiler.graph.rewrite import Graph, rewrite_bindings, tidy
from tcsched._tvm.aliases import Buffer, Expr, PrimExpr, Stmt
from tcsched._tvm.statements import data_of

_DEFINING = (tirx.Bind, tirx.Let, tirx.For, s_tir.SBlockRealize)
# As in a fused kernel, a failure sets a flag and gives a value that is safe to go on with.
_INDEX = """
template <typename T>
__device__ long long tcsched_index(T given, long long extent, long long length, void* flag) {
  long long index = given < 0 ? given + extent : given;
  if (index >= 0 && index <= extent - length) return index;
  *(char*)flag = 1;
  return 0;
}"""
_DIVISOR = """
template <typename T>
__device__ T tcsched_divisor(T given, void* flag) {
  if (given != 0) return given;
  *(char*)flag = 1;
  return 1;
}"""


def check_plain_kernels(mod: tvm.IRModule, compilation: Compilation) -> tvm.IRModule:
    """A call gains two inputs: the flags, and where its own start."""
    builder = relax.BlockBuilder(mod)

    @functools.cache
    def checked(name: Expr, inputs: int) -> tuple[Expr, list[str]] | None:
        """The function that takes its place, and the failure that each of its flags stands for."""
        if not isinstance(mod[name], tirx.PrimFunc) or not launches_in(function := plain(mod[name], name.name_hint)):
            return None
        checker = _Checker(function.body)
        body = checker.checked(function.body)
        if not checker.flags:
            return None
        flags, first = tirx.Var("flags", "handle"), tirx.Var("first_flag", "int64")
        addresses = [
            tirx.Bind(flag, tirx.handle_add_byte_offset(data_of(flags), first + number))
            for number, flag in enumerate(checker.flags.values())
        ]
        params = [*function.params[:inputs], flags, first, *function.params[inputs:]]
        function = tirx.PrimFunc(params, tirx.SeqStmt([*addresses, body]), attrs=function.attrs)
        return builder.add_func(function.without_attr("global_symbol"), f"checked_{name.name_hint}"), [*checker.flags]

    def rule(_: Graph, var: Expr, call: Expr) -> Expr | None:
        if not op_name(call).startswith("call_tir") or not (found := checked(call.args[0], len(call.args[1].fields))):
            return None
        inputs = relax.Tuple([*call.args[1].fields, relax.ExternFunc(FLAGS), relax.prim_value(len(compilation.errors))])
        compilation.errors += error_messages(mod, [(var.name, failure) for failure in found[1]])
        return rebuilt(call, [found[0], inputs])

    result = rewrite_bindings(mod, rule)
    result.update(tvm.IRModule({name: each for name, each in builder.get().functions_items() if name not in result}))
    return tidy(result)


class _Checker:
    def __init__(self, body: Stmt) -> None:
        self.flags: dict[str, PrimExpr] = {}  # a pointer, by the words for its failure
        self._from_data: set[PrimExpr] = set()
        tvm_ffi.structural_walk(body, [(kind, self._define) for kind in _DEFINING], order="pre")

    def checked(self, body: Stmt) -> Stmt:
        rules = [
            (tvm.ir.TensorLoad, lambda load: tirx.BufferLoad(load.source, self._indices(load.source, load.indices))),
            (tirx.BufferStore, self._store),
            (s_tir.MatchBufferRegion, self._view),
            *((kind, self._division) for kind in (tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod)),
        ]
        return tvm_ffi.structural_map(body, rules, order="post")

    def _define(self, node: Stmt | PrimExpr) -> None:
        if isinstance(node, s_tir.SBlockRealize):
            pairs = [(axis.var, value) for axis, value in zip(node.block.iter_vars, node.iter_values, strict=True)]
        else:
            pairs = [(node.loop_var, [node.min, node.extent]) if isinstance(node, tirx.For) else (node.var, node.value)]
        self._from_data.update(var for var, value in pairs if self._depends_on_data(value))

    def _depends_on_data(self, expr: PrimExpr | list[PrimExpr]) -> bool:
        leaves: list[PrimExpr] = []
        tvm_ffi.structural_walk(expr, [(tvm.ir.TensorLoad, leaves.append), (tvm.ir.Var, leaves.append)])
        return any(isinstance(each, tvm.ir.TensorLoad) or each in self._from_data for each in leaves)

    def _call(self, failure: str, name: str, source: str, dtype: str, *args: PrimExpr | int) -> PrimExpr:
        flag = self.flags.setdefault(failure, tirx.Var("flag", "handle"))
        return cuda_func_call(name, *args, flag, source_code=source, return_type=dtype)

    def _index(self, index: PrimExpr, extent: PrimExpr, length: PrimExpr | int = 1) -> PrimExpr:
        """`length` elements from it on must be within the extent."""
        if not self._depends_on_data(index):
            return index
        if isinstance(index, tirx.Ramp):
            base = self._index(index.base, extent, (index.lanes - 1) * index.stride + 1)
            return tirx.Ramp(base, index.stride.astype("int64"), index.lanes)
        return self._call(BAD_INDEX, "tcsched_index", _INDEX, "int64", index, extent, length)

    def _indices(self, buffer: Buffer, indices: list[PrimExpr]) -> list[PrimExpr]:
        return list(map(self._index, indices, buffer.ty.shape))

    def _store(self, store: Stmt) -> Stmt:
        return tirx.BufferStore(store.buffer, store.value, self._indices(store.buffer, store.indices))

    def _view(self, match: s_tir.MatchBufferRegion) -> s_tir.MatchBufferRegion:
        whole = match.source.source
        ranges = [
            tvm.ir.Range.from_min_extent(self._index(each.min, extent, each.extent), each.extent)
            for each, extent in zip(match.source.region, whole.ty.shape, strict=True)
        ]
        return s_tir.MatchBufferRegion(match.buffer, tirx.BufferRegion(whole, ranges))

    def _division(self, division: PrimExpr) -> PrimExpr:
        dtype = str(division.ty.dtype)
        if "int" not in dtype or "x" in dtype or not self._depends_on_data(division.b):
            return division
        return type(division)(division.a, self._call(ZERO_DIVISOR, "tcsched_divisor", _DIVISOR, dtype, division.b))
