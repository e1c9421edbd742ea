"""The spec keys of attention."""

from tcsched._base.errors import Refused
from tcsched._workloads.attention.workload import TOP_LEFT, Attention
from tcsched._workloads.keys import Operator, Reader, read_dtype, read_flag, read_integer, read_integers, read_names
from tcsched._workloads.records import check_extents

_CAUSAL_FLAGS = {"0": "", "false": "", "no": "", "1": TOP_LEFT, "true": TOP_LEFT, "yes": TOP_LEFT}


def attention_operator() -> Operator:
    optional: dict[str, Reader] = {
        **dict.fromkeys(("kv_heads", "value_dim", "window"), _read_extent),
        **dict.fromkeys(("scale", "soft_cap"), _read_real),
        "causal": lambda _, text: _CAUSAL_FLAGS.get(text.lower(), text.lower()),
        "mask": read_dtype,
        "mask_axes": lambda _, text: "" if text.lower() == "none" else text.lower(),
        **dict.fromkeys(("masked_fill", "lengths", "starts"), read_flag),
        **dict.fromkeys(("empty_rows", "nan_rows"), lambda _, text: text.lower()),
        "layout": lambda key, text: tuple(name.upper() for name in read_names(key, text)),
        **dict.fromkeys(("pitch", "offset"), read_integers),
        **dict.fromkeys(("dtype", "accumulate", "out"), read_dtype),
        **dict.fromkeys(("broadcast", "dynamic"), read_names),
    }
    return Operator(Attention, dict.fromkeys(("b", "heads", "seq_q", "seq_kv", "head_dim"), read_integer), optional)


def _read_extent(key: str, text: str) -> int:
    value = read_integer(key, text)
    check_extents(**{key: value})
    return value


def _read_real(key: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise Refused(f"{key} needs a number, not {text[:40]!r}.") from None
