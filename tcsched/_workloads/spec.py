"""Reading workload specs, such as `dense:m=128,n=1000,k=512`. `str(workload)` writes them."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from tcsched._errors import Refused, unknown
from tcsched._workloads.dtypes import canonical_dtype
from tcsched._workloads.epilogue import parse_epilogue
from tcsched._workloads.gemm.conv import SPATIAL_LETTERS, Conv
from tcsched._workloads.gemm.matmul import Matmul
from tcsched._workloads.records import Workload

_DTYPE_KEYS = ("dtype", "weight_dtype", "accumulate", "out")
_COMMON_KEYS = (*_DTYPE_KEYS, "epilogue", "dynamic")
_MATMUL_KEYS = ("transpose_a", "transpose_b", *_COMMON_KEYS)
_CONV_KEYS = ("stride", "pad", "dilation", "groups", "layout", "kernel_layout", *_COMMON_KEYS)

# Each operator's required keys, then its optional ones.
OPERATORS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "dense": (("m", "n", "k"), _MATMUL_KEYS),
    "batch_matmul": (("b", "m", "n", "k"), _MATMUL_KEYS),
    "conv1d": (("n", "w", "ci", "co", "kernel"), _CONV_KEYS),
    "conv2d": (("n", "h", "w", "ci", "co", "kernel"), _CONV_KEYS),
    "conv3d": (("n", "d", "h", "w", "ci", "co", "kernel"), _CONV_KEYS),
    "conv2d_transpose": (("n", "h", "w", "ci", "co", "kernel"), ("output_pad", *_CONV_KEYS)),
}

_EXAMPLE = "A spec looks like dense:m=128,n=1000,k=512"
_SEPARATOR = re.compile(r"[,;\t](?![^(]*\))")
_FLAGS = {"0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}


def as_workload(spec: str | Workload) -> Workload:
    if isinstance(spec, Workload):
        return spec
    if not isinstance(spec, str):
        raise Refused(f"a workload spec is a string, not {type(spec).__name__}. {_EXAMPLE}")
    return _parse(spec)


@functools.lru_cache(maxsize=4096)
def _parse(spec: str) -> Workload:
    op, colon, rest = spec.partition(":")
    if not colon:
        raise Refused(f"cannot read the spec {spec!r}: it has no colon. {_EXAMPLE}")
    keys: dict[str, str] = {}
    for pair in filter(str.strip, _SEPARATOR.split(rest)):
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not (key and equals and value):
            raise Refused(f"cannot read {pair.strip()!r} in the spec {spec!r}: expected key=value. {_EXAMPLE}")
        if key.lower() in keys:
            raise Refused(f"the key {key!r} stands twice in the spec {spec!r}.")
        keys[key.lower()] = value
    return from_keys(op, keys)


def from_keys(op: str, keys: Mapping[str, str]) -> Workload:
    """The workload of an operator with these lower-case keys, their values still text."""
    op = op.strip().lower()
    if op not in OPERATORS:
        raise Refused(unknown("operator", op, OPERATORS))
    required, optional = OPERATORS[op]
    for key in keys:
        if key not in required + optional:
            raise Refused(unknown(f"{op} key", key, required + optional))
    if missing := [key for key in required if key not in keys]:
        raise Refused(f"{op} needs {', '.join(required)}; missing: {', '.join(missing)}.")
    fields = {key: _read_value(key, text.strip()) for key, text in keys.items()}
    return _conv(op, fields) if op.startswith("conv") else Matmul(**fields)


def _read_value(key: str, text: str) -> Any:
    if key in _DTYPE_KEYS:
        return canonical_dtype(text)
    if key == "epilogue":
        return parse_epilogue(text)
    if key == "dynamic":
        return tuple(name.strip() for name in text.lower().split("+"))
    if key.endswith("layout"):
        return text.upper()
    if key.startswith("transpose"):
        if text.lower() not in _FLAGS:
            raise Refused(f"{key}={text} must be 0 or 1.")
        return _FLAGS[text.lower()]
    if key in ("kernel", "stride", "pad", "dilation", "output_pad"):
        return tuple(_whole_number(key, part) for part in re.split("[xX×]", text))
    return _whole_number(key, text)


def _whole_number(key: str, text: str) -> int:
    if not re.fullmatch(r"\s*[+-]?[0-9]{1,30}\s*", text):
        raise Refused(f"{key} needs a whole number, not {text[:40]!r}.")
    return int(text)


def _conv(op: str, fields: dict[str, Any]) -> Conv:
    rank = int(op[len("conv")])
    image = tuple(fields.pop(letter) for letter in SPATIAL_LETTERS[rank].lower())
    for key, value in fields.items():
        if key in ("kernel", "stride", "pad", "dilation", "output_pad") and len(value) == 1:
            fields[key] = value * rank
    if len(fields.get("pad", ())) == rank:
        fields["pad"] *= 2
    return Conv(image=image, transposed=op.endswith("transpose"), **fields)
