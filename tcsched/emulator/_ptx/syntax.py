"""Splits PTX text into variables, functions and statements. It gives them no meaning yet."""

import re
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

from tcsched._base.errors import Refused

BITS = {kind + str(bits): bits for kind in "bsu" for bits in (8, 16, 32, 64)}
BITS |= {"f16": 16, "bf16": 16, "f16x2": 32, "bf16x2": 32, "f32": 32, "f32x2": 64, "f64": 64, "pred": 1}
NAME = r"[A-Za-z_$%][\w$]*"
MAX_VARIABLE_BYTES = 1 << 28
MAX_NESTING = 64

# Debugging directives end with their line, not with a semicolon. No instruction that we know takes a string.
_IGNORED = re.compile(r'//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)|"[^"\n]*"|\.(?:loc|file)[ \t][^\n]*')
_SPACE = re.compile(r"\s*")
_HEADER = re.compile(r"\.(version|target|address_size)[ \t]+([^\n]*)")
_BRACE = re.compile(r"[{}]")
_BODY_OR_END = re.compile(r"[{;]")
_FUNCTION = re.compile(
    rf"(?:\.(?:visible|weak|extern)\s+)*\.(entry|func)\s*(?:\(([^()]*)\)\s*)?({NAME})\s*(?:\(([^()]*)\))?"
)
_LABEL = re.compile(rf"({NAME})\s*:(?!:)")
_DECLARATION = re.compile(r"(?:\.\w+\s*(?:(?<=\s)\d+\s*)?)+")
_DECLARATOR = re.compile(rf"({NAME})\s*(?:<(\d{{1,9}})>|((?:\[\d{{0,12}}\])*))")
_INTEGER = re.compile(r"([-+]?)(0[xX][0-9a-fA-F]{1,16}|0[bB][01]{1,64}|0[0-7]{0,22}|[1-9][0-9]{0,19})U?")
_FLOAT_BITS = re.compile(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}")
_DECIMAL = re.compile(r"[-+]?(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")


class Malformed(Exception):
    """Something wrong in the statement at hand. Whoever knows the line turns it into a refusal."""

    def at(self, line: int, statement: str) -> Refused:
        return Refused(f"PTX line {line}: {self}: {' '.join(statement[:400].split())[:160]}")


class Statement(NamedTuple):
    line: int
    text: str


class Label(NamedTuple):
    name: str


Block = list["Statement | Label | Block"]


@dataclass(eq=False)
class Declaration:
    name: str
    space: str
    type: str
    align: int
    size: int
    count: int | None  # of registers declared as %r<count>
    external: bool
    values: list[str]


@dataclass
class Function:
    is_entry: bool
    line: int
    results: str
    params: str
    directives: str
    body: str
    body_line: int


@dataclass
class Module:
    functions: dict[str, Function] = field(default_factory=dict)
    variables: dict[str, Declaration] = field(default_factory=dict)


def integer(text: str) -> int:
    match = _INTEGER.fullmatch(text)
    if not match:
        raise Malformed(f"{text[:40]!r} is not an integer")
    sign, digits = match.groups()
    return int(sign + digits, 8 if digits[0] == "0" and digits.isdigit() else 0)


def literal(text: str, type: str) -> int:
    """The bits of a number, as an operand of this type."""
    bits = BITS[type]
    if _FLOAT_BITS.fullmatch(text):
        if 4 * len(text[2:]) == bits:
            return int(text[2:], 16)
        (value,) = struct.unpack(">f" if text[1] in "fF" else ">d", bytes.fromhex(text[2:]))
    elif _DECIMAL.fullmatch(text):
        value = float(text)
    elif "f" in type and integer(text):
        raise Malformed(f"an integer cannot stand for a .{type}")
    else:
        return integer(text) % (1 << bits)
    if type not in ("f32", "f64"):
        raise Malformed(f"a float cannot stand for a .{type}")
    try:
        return int.from_bytes(struct.pack(">f" if bits == 32 else ">d", value), "big")
    except OverflowError:
        raise Malformed(f"{text} does not fit a .{type}") from None


def declarations(text: str) -> list[Declaration]:
    """Reads a statement such as `.shared .align 16 .b8 tile[512]` or `.reg .b32 a, b`."""
    head = _DECLARATION.match(text)
    if not head:
        raise Malformed("not a declaration")
    words = head[0].replace(".", " ").split()
    space, type, align, external, points = "", "", 0, False, False
    while words:
        word = words.pop(0)
        if word == "align" and words:
            given = integer(words.pop(0))
            align = align if points else given  # after .ptr, it describes what the parameter points to
        elif word in ("reg", "param", "shared", "local", "global", "const"):
            space = space or word
        elif word in BITS:
            type = word
        elif word in ("visible", "weak", "common", "extern", "ptr"):
            external, points = external or word == "extern", points or word == "ptr"
        else:
            raise Malformed(f"unknown directive .{word}")
    if not space or not type or (type == "pred" and space != "reg") or align & (align - 1) or align > 1 << 16:
        raise Malformed("a declaration needs a space, a type and a power of two as its alignment")
    names, _, initializer = text[head.end() :].partition("=")
    values = re.findall(r"[^\s{},]+", initializer)
    found = []
    for name in names.split(","):
        match = _DECLARATOR.fullmatch(name.strip())
        if not match:
            raise Malformed(f"cannot read the name {name.strip()[:40]!r}")
        size = BITS[type] // 8
        for extent in re.findall(r"\[(\d*)\]", match[3] or ""):
            size *= int(extent) if extent else len(values)
            if size > MAX_VARIABLE_BYTES:
                raise Malformed("the variable is too large")
        count = int(match[2]) if match[2] else None
        found.append(Declaration(match[1], space, type, align or BITS[type] // 8, size, count, external, values))
    return found


def _closing_brace(text: str, opening: int) -> int:
    depth = 0
    for brace in _BRACE.finditer(text, opening):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    raise Malformed("the text ends before the closing brace")


class _Cursor:
    """A cursor in some text, which knows its line."""

    def __init__(self, text: str, line: int) -> None:
        self.text, self.line, self.at = text, line, 0
        self.move(0)

    def move(self, to: int) -> None:
        """Goes to the first character at or after `to` that is not blank."""
        blank = _SPACE.match(self.text, to)
        assert blank
        self.line += self.text.count("\n", self.at, blank.end())
        self.at = blank.end()

    def statement(self) -> Statement:
        end = self.text.find(";", self.at)
        if end < 0:
            raise Malformed("the text ends before the semicolon")
        found = Statement(self.line, self.text[self.at : end].rstrip())
        self.move(end + 1)
        return found

    def refuse(self, error: Malformed) -> Refused:
        return error.at(self.line, self.text[self.at : self.at + 80])


def _read_function(cursor: _Cursor, match: re.Match[str], module: Module) -> None:
    text = cursor.text
    after = _BODY_OR_END.search(text, match.end())
    if not after:
        raise Malformed("the text ends before the function's body")
    end = after.start()
    if after[0] == "{":
        end = _closing_brace(text, after.start())
        body_line = cursor.line + text.count("\n", cursor.at, after.start())
        directives, body = text[match.end() : after.start()], text[after.end() : end]
        module.functions[match[3]] = Function(
            match[1] == "entry", cursor.line, match[2] or "", match[4] or "", directives, body, body_line
        )
    cursor.move(end + 1)


def read_module(ptx: str) -> Module:
    """Finds the functions and variables. Bodies are left as text until one is needed."""
    cursor = _Cursor(_IGNORED.sub(lambda match: " " + "\n" * match[0].count("\n"), ptx.rstrip("\0")), 1)
    text, module = cursor.text, Module()
    try:
        while cursor.at < len(text):
            if header := _HEADER.match(text, cursor.at):
                if header[1] == "address_size" and header[2].strip() != "64":
                    raise Malformed("only 64-bit addresses are supported")
                cursor.move(header.end())
            elif function := _FUNCTION.match(text, cursor.at):
                _read_function(cursor, function, module)
            elif text.startswith(".section", cursor.at):
                cursor.move(_closing_brace(text, cursor.at) + 1)
            elif not (statement := cursor.statement()).text.startswith(".pragma"):
                try:
                    module.variables |= {variable.name: variable for variable in declarations(statement.text)}
                except Malformed as error:
                    raise error.at(*statement) from None
    except Malformed as error:
        raise cursor.refuse(error) from None
    return module


def read_body(function: Function) -> Block:
    cursor = _Cursor(function.body, function.body_line)
    open_blocks: list[Block] = [[]]
    try:
        while cursor.at < len(cursor.text):
            first = cursor.text[cursor.at]
            if first == "{":
                inner: Block = []
                open_blocks[-1].append(inner)
                open_blocks.append(inner)
                cursor.move(cursor.at + 1)
            elif first == "}":
                open_blocks.pop()
                cursor.move(cursor.at + 1)
            elif label := _LABEL.match(cursor.text, cursor.at):
                open_blocks[-1].append(Label(label[1]))
                cursor.move(label.end())
            elif (statement := cursor.statement()).text:
                open_blocks[-1].append(statement)
            if not 0 < len(open_blocks) <= MAX_NESTING:
                raise Malformed("the braces do not match, or nest too deeply")
    except Malformed as error:
        raise cursor.refuse(error) from None
    return open_blocks[0]
