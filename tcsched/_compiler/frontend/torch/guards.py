"""What the tracing of a program assumed of its dynamic axes. At other sizes the model might take another branch.

A guard does not say whether the model's code or PyTorch's made it, so every guard on sizes becomes a condition.
"""

import ast
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch.utils import _pytree as pytree
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from tcsched._base.conditions import holds
from tcsched._base.errors import Refused
from tcsched._base.sizes import Size, Symbolic, names_in, parse
from tcsched._compiler.frontend.signature import Signature
from tcsched._compiler.frontend.torch.extents import SYMBOLIC, SymbolicSizes
from tcsched._compiler.frontend.values import same_extent
from tcsched._compiler.graph.attributes import AXIS_PREFIX
from tcsched._compiler.graph.exprs import dims_of
from tcsched._tvm.aliases import Dim
from tcsched._tvm.sizes import from_tir

# The keys, indices and attributes that lead from `forward`'s arguments to a tensor.
_Path = tuple[Any, ...]
_OF_A_LAYOUT = ("stride", "storage_offset", "IsNonOverlappingAndDenseIndicator")


def conditions_of(
    programs: tuple[torch.export.ExportedProgram, torch.export.ExportedProgram],
    examples: dict[str, torch.Tensor],
    signature: Signature,
    extents: SymbolicSizes,
) -> list[str]:
    """Those on the axes that stay dynamic. `programs` are the original and its decomposition, which has `examples`."""
    guards = [*_input_guards(examples, signature, extents), *_stored_guards(programs[0], signature)]
    conditions = []
    for guard in (*guards, *_traced_guards(programs, examples, extents)):
        if _reads_a_layout(guard):  # a compiled model takes a tensor's values, wherever they lie in memory
            continue
        text = ast.unparse(guard)
        try:
            is_met = holds(text, dict.fromkeys(signature.relations.axes, 1))
        except ValueError:
            raise Refused(
                f"the program was traced for sizes where {text.replace(AXIS_PREFIX, '')!r}, and a compiled model "
                "cannot check that. Export it with those axes fixed."
            ) from None
        condition = parse(text)
        if not names_in(condition) and not is_met:
            raise Refused(f"the program was traced for other sizes: with these shapes it would need {text}.")
        if names_in(condition) and not _is_identity(condition):
            conditions.append(str(condition))
    return conditions


def _input_guards(
    examples: dict[str, torch.Tensor], signature: Signature, extents: SymbolicSizes
) -> Iterator[ast.expr]:
    """Each input has the size that PyTorch gives it, such as 2 × n."""
    for name, example in examples.items():
        for own, size in zip(dims_of(signature.inputs[name]), extents.shape(example), strict=True):
            if not same_extent(own, size):
                yield ast.Compare(_syntax_of(own), [ast.Eq()], [_syntax_of(size)])


def _stored_guards(program: torch.export.ExportedProgram, signature: Signature) -> Iterator[ast.expr]:
    """They are Python, such as `L['x'].size()[0] % 2 == 0`. PyTorch keeps them from 2.9 on."""
    try:
        guards = [ast.parse(guard, mode="eval").body for guard in getattr(program, "_guards_code", ())]
    except (SyntaxError, TypeError, ValueError):
        raise Refused("one of the program's guards is not an expression. Export it again.") from None
    names = _inputs_by_path(program) if guards else {}

    def size(node: ast.AST) -> Dim | None:
        match node:
            case ast.Subscript(ast.Call(ast.Attribute(tensor, "size")), ast.Constant(int(axis))):
                path = _path_of(tensor)
                name = names.get(path) or names.get(path[1:])  # the second is one of **kwargs
                shape = dims_of(signature.inputs[name]) if name in signature.inputs else []
                return shape[axis] if axis < len(shape) else None
        return None

    return map(_Substitution(size).visit, guards)


def _traced_guards(
    programs: tuple[torch.export.ExportedProgram, ...], examples: dict[str, torch.Tensor], extents: SymbolicSizes
) -> Iterator[ast.expr]:
    """The graph's assertions, and what PyTorch has assumed in this process, as where a decomposition branches."""
    sizes = [size for example in examples.values() for size in example.shape if isinstance(size, torch.SymInt)]
    if not sizes:
        return
    shape_env = sizes[0].node.shape_env
    known = extents.symbols.keys()  # a claim with other symbols is about a layout, or about a tensor's values
    guards = (shape_env.replace(guard.expr) for guard in shape_env.guards)
    claims = [guard for guard in guards if guard.free_symbols <= known and not _holds_from_2(guard)]
    claims += [claim for program in programs for node in program.graph.nodes for claim in _claims_of(node)]
    symbols = {str(symbol): value for symbol, value in extents.symbols.items()}
    substitution = _Substitution(lambda node: symbols.get(node.id) if isinstance(node, ast.Name) else None)
    for claim in dict.fromkeys(map(shape_env.replace, claims)):
        if claim.free_symbols <= known:
            yield substitution.visit(ast.parse(PythonPrinter().doprint(claim), mode="eval").body)


def _holds_from_2(claim: Any) -> bool:
    """Export proves such a claim and notes no guard. A loaded program's ranges start lower, so its layouts do."""
    shifted = claim.xreplace({each: sympy.Dummy(positive=True, integer=True) + 1 for each in claim.free_symbols})
    if shifted.is_Relational:
        shifted = shifted.func(sympy.expand(shifted.lhs - shifted.rhs), 0)
    ranges = {each: ValueRanges(1, int_oo) for each in shifted.free_symbols}
    return shifted is sympy.true or bound_sympy(shifted, ranges).lower is sympy.true


def _claims_of(node: torch.fx.Node) -> list[Any]:
    """An assertion's claim, or what an operator checks as it runs and PyTorch takes for granted of a dynamic axis."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return []

    def exact(value: Any) -> Any:
        return value.node.expr if isinstance(value, SYMBOLIC) else sympy.sympify(value, strict=True)

    formals = node.target._schema.arguments
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda each: each.meta.get("val"))
    given = [*args, *(kwargs.get(formal.name, formal.default_value) for formal in formals[len(args) :])]
    match node.target.name().removeprefix("aten::"), given:
        case "_assert_scalar", [torch.SymBool() as claim, _]:
            return [exact(claim)]
        case ("topk" | "kthvalue", [x, count, axis, *_]) | ("unfold", [x, axis, count, _]) if x.ndim:
            return [exact(count) <= exact(x.shape[axis])]
        case "pad", [x, widths, "reflect", _]:
            return [exact(width) < exact(x.shape[-1 - side // 2]) for side, width in enumerate(widths)]
    return []


class _Substitution(ast.NodeTransformer):
    """Puts an extent in the place of each node that stands for one."""

    def __init__(self, extent_of: Callable[[ast.AST], Dim | None]) -> None:
        self._extent_of = extent_of

    def visit(self, node: ast.AST) -> Any:
        extent = self._extent_of(node)
        return self.generic_visit(node) if extent is None else _syntax_of(extent)


def _syntax_of(extent: Dim) -> ast.expr:
    return ast.parse(str(from_tir(extent)), mode="eval").body


def _inputs_by_path(program: torch.export.ExportedProgram) -> dict[_Path, str]:
    names = [spec.arg.name for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
    args, kwargs = pytree.tree_unflatten(names, program.call_spec.in_spec)
    parameters = program.module_call_graph[0].signature.forward_arg_names or ()
    leaves = pytree.tree_leaves_with_path(dict(zip(parameters, args, strict=False)) | kwargs)
    named = {tuple(dataclasses.astuple(key)[0] for key in path): name for path, name in leaves}
    paths: dict[_Path, str] = {("flat_args", index): name for index, name in enumerate(names)}
    for (parameter, *rest), name in named.items():
        # The signature calls `args_0` what a guard calls `args[0]`.
        stem, _, index = parameter.rpartition("_")
        if index.isdecimal():
            paths[(stem, int(index), *rest)] = name
    return paths | named


def _path_of(node: ast.expr) -> _Path:
    match node:
        case ast.Subscript(container, ast.Constant(key)) | ast.Attribute(container, key):
            return (*_path_of(container), key)
    return ()


def _reads_a_layout(guard: ast.expr) -> bool:
    functions = (node.func for node in ast.walk(guard) if isinstance(node, ast.Call))
    return any(getattr(each, "attr", getattr(each, "id", None)) in _OF_A_LAYOUT for each in functions)


def _is_identity(condition: Size) -> bool:
    """As when two axes that had to be equal have become one."""
    return isinstance(condition, Symbolic) and condition.op == "==" and len(set(condition.operands)) == 1
