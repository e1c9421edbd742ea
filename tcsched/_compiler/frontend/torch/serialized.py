"""The graph of a .pt2 file, as JSON, made fit for PyTorch's deserializer.

That trusts its input. It evaluates each symbolic size, pastes names into Python source, resolves any function that a
node names, and imports the modules that a pytree names.
"""

import ast
import importlib
import json
import re
from typing import Any

import sympy
import torch
from torch.utils._sympy import functions

from tcsched._base.errors import Refused
from tcsched._compiler.frontend.torch.call import operator_named

_CPU = {"type": "cpu", "index": None}
_LEAF: dict[str, Any] = {"type": None, "context": None, "children_spec": []}

# Fields that become a variable's or an argument's name in generated Python, and those that it puts between quotes.
_IDENTIFIERS = ("name", "as_name", "forward_arg_names")
_ATTRIBUTES = ("parameter_name", "buffer_name", "tensor_constant_name", "custom_obj_name", "user_input_name", "fqn")
_METADATA = ("stack_trace", "nn_module_stack", "torch_fn")

_FUNCTIONS = re.compile(
    r"_operator\.(add|sub|mul|truediv|floordiv|mod|pow|neg|pos|abs|eq|ne|lt|le|gt|ge|and_|or_|not_|[lr]shift|getitem)"
    r"|math\.(trunc|floor|ceil)|torch\.(sym_(int|float|ite|max|min|not|sum|sqrt)|_sym_[a-z0-9]+)"
    r"|torch\._functorch\.predispatch\.(_(add|remove)_batch_dim|_vmap_(in|de)crement_nesting|lazy_load_decompositions)"
)
_OPERATOR = re.compile(r"torch\.ops\.(aten|prims|quantized_decomposed)\.(\w+)\.(\w+)")
_WITH_SUBGRAPHS = re.compile(
    r"torch\.ops\.higher_order\.(cond|while_loop|map_impl|scan|out_dtype|wrap_with_set_grad_enabled|wrap_with_autocast)"
)

_SYMBOL = re.compile(r"[a-z]+[0-9]+|true|false|oo|int_oo|nan")
_SYMPY_CLASSES = """Symbol Integer Float Rational Add Mul Pow Max Min Mod Abs floor ceiling And Or Not Eq Ne Equality
    Unequality LessThan GreaterThan StrictLessThan StrictGreaterThan Piecewise ExprCondPair"""
_SIZE_FUNCTIONS = {
    *_SYMPY_CLASSES.split(),
    *(name for name, each in vars(functions).items() if isinstance(each, sympy.FunctionClass)),
}


class NeedsPython(Exception):
    """Its text follows the file's name in a refusal."""


def sanitize(program: dict[str, Any]) -> bool:
    """Move it to the CPU, and put plain containers in place of classes. Gives whether it was on another device."""
    module = program["graph_module"]
    module["module_call_graph"] = [root] = module["module_call_graph"][:1]
    signature, named_tuples = root["signature"], module.get("treespec_namedtuple_fields", {})
    for key in ("in_spec", "out_spec"):
        protocol, tree = json.loads(signature[key])
        signature[key] = json.dumps([protocol, _plain_tree(tree, named_tuples)])
    for name in json.loads(json.loads(signature["in_spec"])[1]["children_spec"][1]["context"]):
        _check_identifier(name)  # of a keyword argument
    checker = _Checker()
    checker.visit(module)
    if checker.has_autocast and checker.has_moved:
        raise NeedsPython("runs under autocast on a GPU, whose casts only that GPU's PyTorch can trace")
    return checker.has_moved


class _Checker:
    def __init__(self) -> None:
        self.has_moved = self.has_autocast = False

    def visit(self, value: Any) -> None:
        if isinstance(value, list):
            for each in value:
                self.visit(each)
        elif isinstance(value, dict):
            if value.get("target") == "torch.ops.higher_order.wrap_with_autocast":
                self.has_autocast |= value["inputs"][2]["arg"] != {"as_bool": False}
            for key, each in value.items():
                if key.endswith("_values") or key == "as_string_to_argument":  # their keys are the model's own words
                    self.visit(list(each.values()))
                else:
                    value[key] = self._field(key, each)

    def _field(self, key: str, value: Any) -> Any:
        if key in ("device", "as_device"):
            self.has_moved |= value["type"] not in ("cpu", "meta")
            return value if value["type"] == "meta" else _CPU
        if key == "metadata":
            return {name: str(text) for name, text in value.items() if name in _METADATA}
        if key == "expr_str":
            return _checked_size(value)
        if key in ("target", "as_operator"):
            _check_operator(value)
        elif key in _IDENTIFIERS:
            for name in value if isinstance(value, list) else [value] if value else []:
                _check_identifier(name)
        elif key in _ATTRIBUTES:
            if not value.isprintable() or set(value) & set("\"'\\"):
                raise _as_source(value)
        else:
            self.visit(value)
        return value


def _check_identifier(name: str) -> None:
    if not name.isidentifier():
        raise _as_source(name)


def _check_operator(name: str) -> None:
    if _FUNCTIONS.fullmatch(name) or _WITH_SUBGRAPHS.fullmatch(name):
        return
    if name == "torch.ops.torchvision.nms.default":
        _require_torchvision()
        return
    if match := _OPERATOR.fullmatch(name):
        if (op := operator_named(f"{match[1]}::{match[2]}.{match[3]}")) is None:
            raise NeedsPython(
                f"calls {name[:100]!r}, which PyTorch {torch.__version__} does not have: it is from a newer release, "
                "or another library registers it"
            )
        # What depends on no input is computed while importing, and `from_file` would read or make any file.
        if isinstance(op, torch._ops.OpOverload) and all(each.name != "filename" for each in op._schema.arguments):
            return
    raise NeedsPython(f"calls {name[:100]!r}, which is not one of PyTorch's operators on tensors")


def _require_torchvision() -> None:
    """Importing it defines its operators, which PyTorch must know to read a graph that calls them."""
    if not hasattr(torch.ops.torchvision, "nms"):
        try:
            importlib.import_module("torchvision")
        except ImportError:
            raise Refused(
                "the program calls torchvision's nms, and reading it needs: pip install torchvision"
            ) from None


def _checked_size(text: str) -> str:
    tree = ast.parse(text, mode="eval").body
    if not _is_size(tree):
        raise _as_source(text)
    return ast.unparse(tree)


def _is_size(node: ast.expr) -> bool:
    """SymPy evaluates a string wherever it expects an expression, so only a symbol or a float may be given one."""
    match node:
        case ast.Constant(value):
            return isinstance(value, int | float)
        case ast.Name(name):
            return bool(_SYMBOL.fullmatch(name))
        case ast.UnaryOp(_, operand):
            return _is_size(operand)
        case ast.BinOp(left, _, right) | ast.Compare(left, [_], [right]):
            return _is_size(left) and _is_size(right)
        case ast.Call(ast.Name("Symbol" | "Float"), [ast.Constant(str(text))], options):
            is_plain = bool(re.fullmatch(r"[a-z]+[0-9]+|[-+.e0-9]+", text))
            return is_plain and all(_is_size(each.value) for each in options)
        case ast.Call(ast.Name(name), operands, []):
            return name in _SIZE_FUNCTIONS and all(map(_is_size, operands))
    return False


def _as_source(text: str) -> NeedsPython:
    return NeedsPython(f"has {text[:100]!r} for a name or a size, which PyTorch would run as Python")


def _plain_tree(tree: dict[str, Any], named_tuples: dict[str, Any]) -> dict[str, Any]:
    """Only the tensors matter here, and the keys by which guards find them. Their classes need not be installed."""
    if tree["type"] is None:
        return _LEAF
    children = [_plain_tree(child, named_tuples) for child in tree["children_spec"]]
    match tree["type"], tree["context"]:
        case "collections.namedtuple", name:
            keys = named_tuples.get(name, {}).get("field_names")
        case "collections.defaultdict", context:
            keys = context["dict_context"]
        case _, str(context) if context.startswith("["):
            keys = json.loads(context)
        case _, context:
            keys = context
    match keys:
        case [[*fields], [*_]]:  # a dataclass's fields, and those that are None
            keys = fields
    if isinstance(keys, list) and len(keys) == len(children) and all(isinstance(key, str | int) for key in keys):
        return {"type": "builtins.dict", "context": json.dumps(keys), "children_spec": children}
    return {"type": "builtins.tuple", "context": "null", "children_spec": children}
