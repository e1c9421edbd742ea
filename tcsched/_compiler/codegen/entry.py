"""The pass that gives each function a wrapper for plain TVM, which checks the inputs and raises the kernels' errors.

The function itself is renamed by `body_name`. Its new first parameter is a tensor of flags, a byte for each check in
a kernel. It only enqueues work, so `tcsched.load` calls it with flags of its own, and can capture it in a CUDA graph.
"""

from collections.abc import Callable

import tvm
import tvm_ffi
from tvm import relax, tirx

from tcsched._base.cache import digest
from tcsched._compiler.compilation import Compilation
from tcsched._compiler.graph.exprs import is_tensor, op_name
from tcsched._compiler.graph.rewrite import relax_functions
from tcsched._compiler.graph.subgraphs import is_subgraph
from tcsched._runtime.model.manifest import BODY_PREFIX, WAIT
from tcsched._tvm.aliases import Buffer, Expr, PrimFunc, Stmt
from tcsched._tvm.statements import is_on_host, require, stack_bytes, wait_for_stream
from tcsched._tvm.vm import TENSOR_TO_SHAPE

FLAGS = "tcsched_flags"  # an ExternFunc of this name stands for the flags, until a function has them
_CLEAR, _RAISE = "tcsched_clear_flags", "tcsched_raise_errors"
_ASSERT = "relax.run.assert_op"  # what LegalizeOps makes of an `assert_op`


def body_name(function: str) -> str:
    return BODY_PREFIX + function


def add_wrappers(mod: tvm.IRModule, compilation: Compilation) -> tvm.IRModule:
    builder = relax.BlockBuilder(mod)
    functions = relax_functions(mod)
    flags = {name: relax.Var("flags", relax.AnyType()) for name in functions}
    bodies = {
        name: builder.add_func(
            _as_body(name.name_hint, function, flags[name], function.body), body_name(name.name_hint)
        )
        for name, function in functions.items()
    }
    if compilation.errors:
        compilation.host_functions |= {
            _CLEAR: _clear_flags(len(compilation.errors)),
            _RAISE: _raise_errors(compilation.errors),
        }
    for name, function in functions.items():
        body = _passing_on(flags[name], function.body, bodies, compilation)
        builder.update_func(bodies[name], _as_body(name.name_hint, function, flags[name], body))
        if not is_subgraph(function):
            builder.update_func(name, _wrapper(name.name_hint, function, bodies[name], compilation))
    mod = builder.get()
    for name in (name for name, function in functions.items() if is_subgraph(function)):
        del mod[name]
    return mod


def _as_body(name: str, function: relax.Function, flags: Expr, body: Expr) -> relax.Function:
    """Its symbol keeps the builder from merging it with an equal function."""
    result = relax.Function([flags, *function.params], body, function.ret_ty, function.is_pure, function.attrs)
    if "num_input" in function.attrs:
        result = result.with_attr("num_input", int(function.attrs["num_input"]) + 1)
    return result.with_attr("global_symbol", body_name(name))


def _passing_on(flags: Expr, body: Expr, bodies: dict[Expr, Expr], compilation: Compilation) -> Expr:
    def rewritten(call: Expr) -> Expr:
        if _symbol_of(call) == _ASSERT:
            # One of a tensor has kept its check alive, and a kernel makes that.
            return _host_check(call, compilation) if tvm.ir.is_prim_expr(call.args[0]) else relax.op.null_value()
        if call.op not in bodies:
            return call
        return relax.Call(bodies[call.op], [flags, *call.args], call.attrs, call.ty_args, ret_ty=call.ty)

    def filled_in(function: Expr) -> Expr:
        return flags if function.global_symbol == FLAGS else function

    def after_waiting(binding: relax.Binding) -> list[relax.Binding]:
        if (tensor := _read_by_host(binding.value)) is None:
            return [binding]
        compilation.host_functions[WAIT] = _wait_for_tensor()
        wait = relax.Call(relax.ExternFunc(WAIT), [flags, tensor], ret_ty=relax.AnyType())
        return [relax.VarBinding(relax.Var("waited", wait.ty), wait), binding]

    def with_waits(block: relax.BindingBlock) -> relax.BindingBlock:
        return relax.BindingBlock([each for binding in block.bindings for each in after_waiting(binding)])

    rules = [(relax.Call, rewritten), (relax.ExternFunc, filled_in), (relax.BindingBlock, with_waits)]
    return tvm_ffi.structural_map(body, rules, order="post")


def _read_by_host(value: Expr) -> Expr | None:
    """The tensor whose values give a condition or a shape."""
    if isinstance(value, relax.If):
        return value.cond if is_tensor(value.cond) else None
    is_shape = op_name(value) == "tensor_to_shape" or _symbol_of(value) == TENSOR_TO_SHAPE
    return value.args[0] if is_shape else None


def _symbol_of(value: Expr) -> str | None:
    return getattr(value.op, "global_symbol", None) if isinstance(value, relax.Call) else None


def _wait_for_tensor() -> PrimFunc:
    """TVM reads it on the default stream. A caller whose flags are on the host sees to that itself."""
    flags, tensor = tirx.Var("flags", "handle"), tirx.Var("tensor", "handle")
    wait = tirx.IfThenElse(tirx.Not(is_on_host(flags)), tirx.SeqStmt(wait_for_stream(tensor)), None)
    return tirx.PrimFunc([flags, tensor], wait).with_attr("global_symbol", WAIT)


def _host_check(assertion: Expr, compilation: Compilation) -> Expr:
    """TVM's own assertion is written in Python."""
    claim, error = tirx.Var("claim", "int64"), str(assertion.args[-1].value)
    name = f"tcsched_require_{digest(error)[:12]}"
    compilation.host_functions[name] = tirx.PrimFunc([claim], require(claim != 0, error, AssertionError)).with_attr(
        "global_symbol", name
    )
    args = [assertion.args[0].astype("int64")]
    return relax.Call(relax.ExternFunc(name), args, ty_args=[assertion.ty], ret_ty=assertion.ty)


def _wrapper(name: str, function: relax.Function, body: Expr, compilation: Compilation) -> relax.Function:
    """Its parameters have no shapes, since the virtual machine would check those first, in words of its own."""
    params = [relax.Var(each.name, relax.analysis.get_static_type(each.ty)) for each in function.params]
    bindings: list[relax.Binding] = []

    def bind(value: Expr) -> Expr:
        bindings.append(relax.VarBinding(relax.Var("value", relax.AnyType()), value))
        return bindings[-1].var

    def call(callee: Expr, *args: Expr) -> Expr:
        return bind(relax.Call(callee, args, ty_args=[relax.AnyType()], ret_ty=relax.AnyType()))

    if (check := compilation.input_checks.get(name)) is not None:
        symbol = f"tcsched_check_inputs_{list(compilation.input_checks).index(name)}"
        compilation.host_functions[symbol] = check.with_attr("global_symbol", symbol)
        call(relax.ExternFunc(symbol), *filter(is_tensor, params))
    if compilation.errors:
        flags = bind(relax.op.builtin.alloc_tensor(relax.ShapeExpr([len(compilation.errors)]), "uint8", 0))
        call(relax.ExternFunc(_CLEAR), flags, flags)
        result = call(body, flags, *params)
        call(relax.ExternFunc(_RAISE), flags, flags)
    else:
        result = call(body, bind(relax.op.null_value()), *params)
    sequence = relax.BlockBuilder().normalize(relax.SeqExpr([relax.BindingBlock(bindings)], result))
    wrapper = relax.Function(params, sequence, relax.AnyType(), is_pure=False)
    return wrapper.with_attr("global_symbol", name) if "global_symbol" in function.attrs else wrapper


def _clear_flags(count: int) -> PrimFunc:
    """TVM's pool may have taken the memory from kernels that are still running, so this waits too."""

    def clear(flags: Buffer, zeros: Buffer) -> list[Stmt]:
        index = tirx.Var("index", "int32")
        fill = tirx.For(index, 0, count, tirx.ForKind.SERIAL, tirx.BufferStore(zeros, tirx.const(0, "uint8"), [index]))
        return [fill, tirx.Evaluate(tirx.call_packed("runtime.TVMTensorCopyFromBytes", flags, zeros.data, count))]

    return _after_waiting(_CLEAR, count, clear)


def _raise_errors(errors: list[str]) -> PrimFunc:
    def check(flags: Buffer, on_host: Buffer) -> list[Stmt]:
        copy = tirx.Evaluate(tirx.call_packed("runtime.TVMTensorCopyToBytes", flags, on_host.data, len(errors)))
        return [copy, *(require(on_host[at] == tirx.const(0, "uint8"), error) for at, error in enumerate(errors))]

    return _after_waiting(_RAISE, len(errors), check)


def _after_waiting(name: str, count: int, body: Callable[[Buffer, Buffer], list[Stmt]]) -> PrimFunc:
    """`name(flags, flags)`, as a buffer to copy and as a handle that tells its GPU. `body` gets host memory too."""
    flags, handle = tirx.decl_buffer((count,), "uint8", "flags", layout=None), tirx.Var("handle", "handle")
    setup, on_host = stack_bytes(count)
    statements = [*setup, *wait_for_stream(handle), *body(flags, on_host)]
    return tirx.PrimFunc([flags, handle], tirx.SeqStmt(statements)).with_attr("global_symbol", name)
