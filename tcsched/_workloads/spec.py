"""Reading workload specs, such as `dense:m=128,n=1000,k=512`. `str(workload)` writes them."""

import functools
import re
from collections.abc import Mapping

from tcsched._base.errors import Refused, unknown
from tcsched._workloads.attention.keys import attention_operator
from tcsched._workloads.gemm.operators import conv_operator, matmul_operator
from tcsched._workloads.keys import Operator
from tcsched._workloads.records import Workload

OPERATORS: dict[str, Operator] = {
    "dense": matmul_operator(batched=False),
    "batch_matmul": matmul_operator(batched=True),
    "conv1d": conv_operator(1),
    "conv2d": conv_operator(2),
    "conv3d": conv_operator(3),
    "conv2d_transpose": conv_operator(2, transposed=True),
    "attention": attention_operator(),
}

_EXAMPLE = "A spec looks like dense:m=128,n=1000,k=512"
_SEPARATOR = re.compile(r"[,;\t](?![^(]*\))")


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
    operator = OPERATORS[op]
    readers = operator.readers
    for key in keys:
        if key not in readers:
            raise Refused(unknown(f"{op} key", key, readers))
    if missing := [key for key in operator.required if key not in keys]:
        raise Refused(f"{op} needs {', '.join(operator.required)}; missing: {', '.join(missing)}.")
    return operator.make(**{key: readers[key](key, text.strip()) for key, text in keys.items()})
