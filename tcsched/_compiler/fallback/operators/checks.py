"""The operators that check a tensor's values."""

from tcsched._compiler.fallback.ir.checks import Check, checked, is_outside, is_zero
from tcsched._compiler.fallback.ir.indices import as_value, choose, less, subscript
from tcsched._compiler.fallback.ir.tensors import Elementwise, Indices, Read, Tensor, broadcast
from tcsched._compiler.fallback.ir.values import Value, all_of
from tcsched._compiler.fallback.operators.call import Definer, OperatorCall
from tcsched._compiler.graph.checks import CHECK_INDEX, CHECK_NONZERO


def _in_its_branch(call: OperatorCall, read: Read, at: Indices, x: Value, fails: Value) -> Value:
    _, conditions, failure, *_ = call.args
    is_taken = all_of(*(read(each, broadcast(at, each.shape)) for each in conditions))
    return checked(read, x, all_of(is_taken, fails), Check(call.variable, failure))


def _check_index(call: OperatorCall) -> Tensor:
    indices, _, _, extents, from_end = call.args

    def body(read: Read, at: Indices) -> Value:
        given, extent = read(indices, at), extents[0]
        for position, own in enumerate(extents[1:]):
            extent = choose(less(position, at[-1]), own, extent)
        fails = is_outside(given, extent * from_end * -1, extent)
        return _in_its_branch(call, read, at, as_value(subscript(given, extent), "int64"), fails)

    return Elementwise(call.shape, "int64", body)


def _check_nonzero(call: OperatorCall) -> Tensor:
    def body(read: Read, at: Indices) -> Value:
        x = read(call.args[0], at)
        return _in_its_branch(call, read, at, x, is_zero(x))

    return Elementwise(call.shape, call.dtype, body)


DEFINITIONS: dict[str, Definer] = {CHECK_INDEX: _check_index, CHECK_NONZERO: _check_nonzero}
