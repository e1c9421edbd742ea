"""The graph rewrites that come before matching. They give plain Relax, which runs on any target."""

import tvm
from tvm import relax

from tcsched._graph.rewrite import tidy
from tcsched._relax.transform.activations import recognise_activations
from tcsched._relax.transform.constants import fold_constants
from tcsched._relax.transform.decompose import decompose
from tcsched._relax.transform.int8 import rewrite_int8
from tcsched._relax.transform.layer_norm import recognise_layer_norms
from tcsched._relax.transform.layout import to_channels_last


def simplify(mod: tvm.IRModule) -> tvm.IRModule:
    """Fold constants and batch norm, expose products, and recognise spelt-out operators. Dtypes are kept."""
    mod = decompose(fold_constants(as_dataflow(mod)))
    return recognise_layer_norms(recognise_activations(fold_constants(mod)))


def prepare(mod: tvm.IRModule) -> tvm.IRModule:
    """The module in the form that products are matched in."""
    mod = to_channels_last(simplify(rewrite_int8(as_dataflow(mod))))
    return tidy(relax.transform.EliminateCommonSubexpr()(mod))


def as_dataflow(mod: tvm.IRModule) -> tvm.IRModule:
    return tidy(relax.transform.ConvertToDataflow(min_size=1)(mod))
