"""The dtypes that a spec can name. Most are known only so that they can be refused by name."""

from tcsched._base.errors import Refused, unknown

BITS = {
    "float64": 64,
    "float32": 32,
    "tf32": 32,
    "float16": 16,
    "bfloat16": 16,
    "float8_e4m3fn": 8,
    "float8_e5m2": 8,
    "int64": 64,
    "int32": 32,
    "int16": 16,
    "int8": 8,
    "int4": 4,
    "uint64": 64,
    "uint32": 32,
    "uint16": 16,
    "uint8": 8,
    "uint4": 4,
    "bool": 8,
}

_ALIASES = {
    alias: name
    for name, aliases in {
        "float64": ("fp64", "f64", "double"),
        "float32": ("fp32", "f32", "float", "single"),
        "float16": ("fp16", "f16", "half"),
        "bfloat16": ("bf16",),
        "float8_e4m3fn": ("fp8", "float8", "e4m3", "float8_e4m3"),
        "float8_e5m2": ("e5m2",),
        "int32": ("i32", "s32"),
        "int8": ("i8", "s8"),
        "int4": ("i4", "s4"),
        "uint8": ("u8",),
    }.items()
    for alias in aliases
}


def canonical_dtype(text: str) -> str:
    name = text.strip().lower()
    name = _ALIASES.get(name, name)
    if name not in BITS:
        raise Refused(unknown("dtype", text, BITS))
    return name


def is_integer(dtype: str) -> bool:
    return "int" in dtype


def itemsize(dtype: str) -> int:
    return -(-BITS[dtype] // 8)
