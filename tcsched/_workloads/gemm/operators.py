"""The spec keys of the GEMM operators."""

import functools
from typing import Any

from tcsched._base.errors import Refused
from tcsched._workloads.epilogue import parse_epilogue
from tcsched._workloads.gemm.conv import SPATIAL_LETTERS, Conv
from tcsched._workloads.gemm.matmul import Matmul
from tcsched._workloads.gemm.norm import parse_norm
from tcsched._workloads.gemm.packed import PackedDense
from tcsched._workloads.gemm.rotary import ROTARY_KEYS, with_rotary_gathered
from tcsched._workloads.keys import Operator, Reader, read_dtype, read_flag, read_integer, read_integers, read_names

_COMMON_KEYS: dict[str, Reader] = {
    **dict.fromkeys(("dtype", "weight_dtype", "accumulate", "out"), read_dtype),
    "epilogue": lambda _, text: parse_epilogue(text),
    "dynamic": read_names,
}
_GATE_KEYS: dict[str, Reader] = {"gate": lambda _, text: text.lower(), "gate_last": read_flag}
_NORM_KEYS: dict[str, Reader] = {"norm": lambda _, text: parse_norm(text)}
_PACKED_KEYS: dict[str, Reader] = {
    "block": read_integer,
    "scale_dtype": read_dtype,
    "zero_point": lambda key, text: text.lower() if text.isalpha() else read_integer(key, text),
    "offset": read_flag,
    "dequantize": read_dtype,
}


def matmul_operator(*, batched: bool) -> Operator:
    transposes = dict.fromkeys(("transpose_a", "transpose_b"), read_flag)
    of_dense = {} if batched else _NORM_KEYS | _PACKED_KEYS | ROTARY_KEYS
    optional = {**transposes, **_COMMON_KEYS, **_GATE_KEYS, **of_dense}
    return Operator(_matmul, dict.fromkeys("bmnk" if batched else "mnk", read_integer), optional)


def _matmul(**keys: Any) -> Matmul:
    fields = with_rotary_gathered(keys)
    if "block" in fields:
        return PackedDense(**fields)
    if given := [key for key in _PACKED_KEYS if key in fields]:
        raise Refused(f"{given[0]} is for packed weights, which need block: how many weights share a scale.")
    return Matmul(**fields)


def conv_operator(rank: int, *, transposed: bool = False) -> Operator:
    sizes = dict.fromkeys(("n", *SPATIAL_LETTERS[rank].lower(), "ci", "co"), read_integer)
    optional: dict[str, Reader] = {
        **({"output_pad": read_integers} if transposed else {"kernel_pitch": read_integer}),
        **dict.fromkeys(("stride", "pad", "dilation"), read_integers),
        "groups": read_integer,
        **dict.fromkeys(("layout", "kernel_layout"), lambda _, text: text.upper()),
        **_COMMON_KEYS,
    }
    return Operator(functools.partial(_conv, rank, transposed), {**sizes, "kernel": read_integers}, optional)


def _conv(rank: int, transposed: bool, **fields: Any) -> Conv:
    image = tuple(fields.pop(letter) for letter in SPATIAL_LETTERS[rank].lower())
    for key, value in fields.items():
        if key in ("kernel", "stride", "pad", "dilation", "output_pad") and len(value) == 1:
            fields[key] = value * rank
    if len(fields.get("pad", ())) == rank:
        fields["pad"] *= 2
    return Conv(image=image, transposed=transposed, **fields)
