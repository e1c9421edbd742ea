"""What the tracing of a program assumed of its dynamic axes. At other sizes the model might take another branch."""

import ast
import re
import warnings
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch.utils import _pytree as pytree
from torch.utils._sympy.printers import PythonPrinter

from tcsched._errors import Refused, TcschedWarning
from tcsched._frontend.conditions import holds
from tcsched._frontend.signature import Signature
from tcsched._frontend.torch.extents import Extents
from tcsched._frontend.values import same_extent
from tcsched._graph.exprs import dims_of
from tcsched._tvm.aliases import Dim

_SIZE = re.compile(r"L((?:\[[^\]]*\]|\.\w+)+?)\.size\(\)\[(\d+)\]")
# PyTorch itself asks whether a size is 0 or 1, to broadcast it or to lay it out. The import is right either way.
_NO_BRANCH = re.compile(r"(!= [01]|> [01]|>= [012])$|^([01] !=|[01] <|[012] <=) |\.stride\(\)|\.storage_offset\(\)")


def conditions_of(
    program: torch.export.ExportedProgram, examples: dict[str, torch.Tensor], signature: Signature, extents: Extents
) -> list[str]:
    """Those that depend on an axis that stays dynamic. `examples` has each input of the decomposed program."""
    sizes = dict.fromkeys(signature.relations.axes, 2)
    conditions = []
    for name, example in examples.items():
        pairs = zip(dims_of(signature.inputs[name]), extents.shape(example), strict=True)
        conditions += [f"{_text(own)} == {_text(traced)}" for own, traced in pairs if not same_extent(own, traced)]
    for condition in (*_guards(program, signature), *_assertions(program, extents)):
        try:
            is_met = holds(condition, sizes)
        except ValueError:
            message = f"the program was traced for sizes where {condition!r}, and the compiled model cannot check that."
            warnings.warn(message, TcschedWarning, stacklevel=2)
            continue
        if "axis_" in condition:
            conditions.append(condition)
        elif not is_met:
            raise Refused(f"the program was traced for other sizes: with these shapes it would need {condition}.")
    return list(dict.fromkeys(ast.unparse(ast.parse(condition)) for condition in conditions))


def _guards(program: torch.export.ExportedProgram, signature: Signature) -> Iterator[str]:
    """They are Python, such as `L['x'].size()[0] % 2 == 0`."""
    guards = [guard for guard in getattr(program, "_guards_code", ()) if not _NO_BRANCH.search(guard)]
    if not guards:
        return
    specs = [spec.arg.name for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
    args, kwargs = pytree.tree_unflatten(specs, program.call_spec.in_spec)
    parameters = program.module_call_graph[0].signature.forward_arg_names or ()
    by_path = pytree.tree_leaves_with_path(dict(zip(parameters, args, strict=False)) | kwargs)
    names = {_words(pytree.keystr(path)): name for path, name in by_path}
    names |= {f"flat_args_{index}": name for index, name in enumerate(specs)}

    def size(match: re.Match[str]) -> str:
        path = _words(match[1])
        name = names.get(path) or names.get(path.partition("_")[2])  # which is one of **kwargs
        return f"({_text(dims_of(signature.inputs[name])[int(match[2])])})" if name in signature.inputs else match[0]

    yield from (_SIZE.sub(size, guard) for guard in guards if not _orders_strides(guard))


def _assertions(program: torch.export.ExportedProgram, extents: Extents) -> Iterator[str]:
    """Those about the values of tensors are dropped."""
    examples = pytree.tree_leaves([node.meta.get("val") for node in program.graph.nodes])
    shapes = ((*example.shape, example.numel()) for example in examples if isinstance(example, torch.Tensor))
    sizes = {size.node.expr for shape in shapes for size in shape if isinstance(size, torch.SymInt)}
    symbols = {str(symbol): f"({_text(value)})" for symbol, value in extents.symbols.items()}
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
        claim = getattr(node.args[0], "meta", {}).get("val")
        if isinstance(claim, torch.SymBool) and extents.knows(claim) and not _is_no_branch(claim.node.expr, sizes):
            guard = PythonPrinter().doprint(claim.node.expr)
            if not _orders_strides(guard):
                yield re.sub(r"\w+", lambda word: symbols.get(word[0], word[0]), guard)


def _is_no_branch(claim: Any, sizes: set[sympy.Expr]) -> bool:
    """That n − 2 is not 1 has become that n is not 3."""
    if not claim.is_Relational or isinstance(claim, sympy.Eq):
        return False
    if isinstance(claim, sympy.Ne) and claim.rhs in (0, 1):
        return True
    excesses = (
        [claim.lhs - claim.rhs, claim.rhs - claim.lhs] if isinstance(claim, sympy.Ne) else [claim.gts - claim.lts]
    )
    return any(excess + least in sizes for excess in excesses for least in (0, 1, 2))


def _orders_strides(guard: str) -> bool:
    """An inequality in a product of sizes is how PyTorch picks a layout or a kernel, and changes no value."""
    tree = ast.parse(guard, mode="eval").body
    if not isinstance(tree, ast.Compare) or isinstance(tree.ops[0], ast.Eq):
        return False

    def varies(node: ast.expr) -> bool:
        return any(isinstance(part, ast.Name) for part in ast.walk(node))

    products = (node for node in ast.walk(tree) if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult))
    return any(varies(each.left) and varies(each.right) for each in products)


def _words(path: str) -> str:
    return "_".join(re.findall(r"\w+", path))


def _text(dim: Dim) -> str:
    return re.sub(r"T\.int64\((-?\d+)\)|\bT\.", lambda match: match[1] or "", str(dim))
