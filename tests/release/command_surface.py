"""The command line and the exported C, as one fact a line. These write into the working folder."""

import csv
import json
import re
import subprocess
from pathlib import Path
from unittest import mock

import click

import tcsched
from tests.release.models import MODELS
from tests.release.python_surface import parameters
from tests.release.support import FIRST_RELEASE, report_of, tcsched_command

_SPEC = "dense:m=16,n=16,k=64"
_LOG = FIRST_RELEASE / "tuned.jsonl"
# The keys of these follow the template that was chosen, what failed, or what is installed.
_OPEN_OBJECTS = ("config", "failures", "dropped", "versions")
# Words that a script would compare with.
_FIXED_WORDS = ("origin", "status", "reference")
_JSON_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}


def options():
    with mock.patch.object(click.Group, "main", autospec=True, return_value=0) as main:
        tcsched_command()
    root = main.call_args.args[0]
    context = click.Context(root, **root.context_settings)
    yield from _options_of("tcsched", root.to_info_dict(context))


def _options_of(name, command):
    yield f"{name}: can be called"
    arguments = [each for each in command["params"] if each["param_type_name"] == "argument"]
    for position, argument in enumerate(arguments):
        yield f"{name}: takes argument {position}"
        if argument["nargs"] == -1:
            yield f"{name}: argument {position} may be repeated"
        if argument["required"]:
            yield f"{name}: requires argument {position}"
    for option in (each for each in command["params"] if each not in arguments and not each["hidden"]):
        for flag in option["opts"]:
            yield f"{name}: takes {flag}" + ("" if option["is_flag"] else " with a value")
        flag = max(option["opts"], key=len)
        yield from (f"{name}: {flag} may be {choice}" for choice in option["type"].get("choices", ()))
        if option["multiple"]:
            yield f"{name}: {flag} may be repeated"
        if option["required"]:
            yield f"{name}: requires {flag}"
        if type(option["default"]) in (str, int):
            yield f"{name}: {flag} defaults to {option['default']}"
    for word, subcommand in command.get("commands", {}).items():
        yield from _options_of(f"{name} {word}", subcommand)


def json_keys(name, value, path=""):
    """Every key of a report, with its type where it has a value."""
    if path:
        yield f"{name}: has {path}"
        if value is not None:
            yield f"{name}: {path} is of type {_JSON_TYPES[type(value)]}"
    key = path.rpartition(".")[2]
    if isinstance(value, list):
        for item in value:
            yield from json_keys(name, item, f"{path}[]")
    elif isinstance(value, dict) and key not in _OPEN_OBJECTS:
        for child, item in value.items():
            yield from json_keys(name, item, f"{path}.{child}")
    elif key in _FIXED_WORDS and value is not None:
        yield f"{name}: {path} may be {value}"


def kernel_reports():
    yield from json_keys("refusal", report_of("explain", f"{_SPEC},dtype=float32", "--gpu", "a100", status=2))
    yield from json_keys("wrong flag", report_of("explain", "--no-such-flag", status=2))
    yield from json_keys("explain", report_of("explain", _SPEC, "--gpu", "a100", "--source"))
    yield from json_keys("verify", report_of("verify", _SPEC, "--gpu", "a100", "--device", "emulator"))
    yield from json_keys("log show", report_of("log", "show", _LOG))
    yield from json_keys("log best", report_of("log", "best", _LOG))
    yield from json_keys("log merge", report_of("log", "merge", _LOG, "-o", "merged.jsonl"))
    Path("damaged.jsonl").write_text(_LOG.read_text() + "no record\n")
    yield from json_keys("log check", report_of("log", "check", "damaged.jsonl", status=1))
    yield from json_keys("pack", report_of("pack", _SPEC, "--gpu", "a100", "--trials", 1))
    # Whether these pass depends on the machine.
    findings = json_keys("doctor", _report_whatever_its_status("doctor"))
    yield from (fact for fact in findings if ": has " in fact)


def _report_whatever_its_status(*args):
    return json.loads(tcsched_command(*args, "--json")[1])


def bench_reports():
    bench = "bench", _SPEC, "--gpu", "a100"
    report_of(*bench, "-o", "first.json")
    yield from json_keys("bench", _report_whatever_its_status(*bench, "--compare", "first.json", "-o", "second.csv"))
    with Path("second.csv").open(encoding="utf-8") as file:
        yield from (f"bench: the CSV has {column}" for column in next(csv.reader(file)))


def model_reports():
    import onnx

    onnx.save(MODELS["a100-static"].as_onnx(), "model.onnx")
    explained = report_of("explain", "model.onnx", "--gpu", "a100")
    yield from json_keys("explain a model", explained)
    compiled = report_of("compile", "model.onnx", "--gpu", "a100", "--check")
    yield from json_keys("compile", compiled)
    for name, report in (("explain a model", explained), ("compile", compiled)):
        yield f"{name}: a float32 matmul has the implementation {report['ops'][-1]['implementation']}"
    result = tcsched.compile(MODELS["b200-int8"].as_onnx(), "a100", "small.so")
    yield from json_keys("compile().report", result.report)
    yield f"compile().path: is named {result.path.name}"
    yield from parameters("compile()", result)


def exported_c():
    specs = (
        "dense:m=16,n=16,k=64,dynamic=m+n,epilogue=bias+scale(0.5)+residual+clip(-1:6)",
        "conv2d:n=1,h=4,w=4,ci=16,co=16,kernel=3x1,pad=1x0,dtype=int8,epilogue=bias+requantize(-128),dynamic=n",
    )
    report = report_of("export", *specs, "--gpu", "a100", "-o", "exported", "--name", "mine")
    yield from json_keys("export", report)
    header = re.sub(r"/\*.*?\*/", "", Path("exported/mine.h").read_text(), flags=re.DOTALL)
    yield from (f"mine.h: {' '.join(prototype.split())}" for prototype in re.findall(r"^\w[^;{#]*\);", header, re.M))
    yield from (f"mine.h: {status}" for status in re.findall(r"TCSCHED_\w+ = -?\d+", header))
    yield from (f"mine.h: defines {macro}" for macro in re.findall(r"#define (\w+_workspace_bytes)", header))
    subprocess.run(["cc", "-c", "exported/mine.c", "-o", "mine.o"], check=True)
    symbols = subprocess.run(["nm", "-gP", "--defined-only", "mine.o"], check=True, capture_output=True, text=True)
    yield from (f"mine.c: defines {line.split()[0]}" for line in symbols.stdout.splitlines())
