"""`tcsched cpp`."""

import shlex
from pathlib import Path

import click

from tcsched._tools.cli.common import echo, json_option, print_json

HEADERS = Path(__file__).parents[2] / "include"


@click.command("cpp")
@click.option("--cflags", is_flag=True, help="Print only the flags for compiling.")
@click.option("--libs", is_flag=True, help="Print only the flags for linking.")
@click.option("--files", is_flag=True, help="Print the shared libraries to ship with the program, one a line.")
@json_option
def command(cflags: bool, libs: bool, files: bool, as_json: bool) -> None:
    """Print the flags that build a C++ program with tcsched.hpp.

    For example: c++ -O2 main.cpp $(tcsched cpp) -o main
    """
    from tcsched._cuda.tvm_runtime import runtime_libraries

    libraries = runtime_libraries()
    compiling, linking = _compiler_flags(), _linker_flags(libraries)
    if as_json:
        found = {"cflags": compiling, "libs": linking, "files": list(map(str, libraries))}
        print_json({"header": str(HEADERS / "tcsched.hpp"), **found})
    elif files:
        echo("\n".join(map(str, libraries)))
    else:
        echo(shlex.join(compiling + linking if cflags == libs else compiling if cflags else linking))


def _compiler_flags() -> list[str]:
    from tcsched._cuda.driver import DEFAULT_CUDA
    from tcsched._cuda.wheels import include_folders
    from tcsched._tvm.runtime import package_folder

    others = [package_folder("tvm_ffi") / "include", *include_folders(DEFAULT_CUDA)]
    return ["-std=c++17", f"-I{HEADERS}", *(word for folder in others for word in ("-isystem", str(folder)))]


def _linker_flags(libraries: list[Path]) -> list[str]:
    folders = dict.fromkeys(library.parent for library in libraries)
    return [
        *(flag for folder in folders for flag in (f"-L{folder}", f"-Wl,-rpath,{folder}")),
        "-Wl,--enable-new-dtags",  # so that LD_LIBRARY_PATH comes before those folders
        "-Wl,--allow-shlib-undefined",  # the machine that builds may have no driver
        "-Wl,--push-state,--no-as-needed",  # TVM's parts register themselves as they load, and nothing names them
        *(f"-l:{library.name}" for library in libraries),
        "-Wl,--pop-state",
        "-ldl",
        "-pthread",
    ]
