"""Builds the emulator's native parts. They are plain shared libraries, with no tie to one Python version.

After a change to their source, `python setup.py -q build_ext -i` rebuilds them in place.
"""

import os
import shutil
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

FLAGS = ["-std=c++17", "-O3", "-g0", "-Wall", "-fvisibility=hidden", "-pthread"]
# Registers are viewed as many types, PTX's integers wrap, and no kernel reads errno or the float flags.
CORE_FLAGS = [*FLAGS, "-fno-strict-aliasing", "-fwrapv", "-fno-math-errno", "-fno-trapping-math"]
# Not build_temp, which pip makes anew for each editable install.
OBJECTS = f"build/objects.{sysconfig.get_platform()}"


def library(name: str, folder: str, flags: list[str], link_flags: list[str]) -> Extension:
    """A shared library of every C++ file in a folder."""
    return Extension(
        name,
        sources=sorted(str(path) for path in Path(folder).glob("*.cpp")),
        depends=sorted(str(path) for path in Path(folder).glob("*.h")),
        extra_compile_args=flags,
        extra_link_args=link_flags,
        language="c++",
    )


def mock_driver(name: str, needs: str, *link_flags: str) -> Extension:
    """One of the mocks for NVIDIA's libraries. It links to an earlier library, in its folder or the one above."""
    linking = [f"-Wl,-soname,{name}{SUFFIXES[name]}", f"-l:{needs}", "-Wl,-rpath,$ORIGIN:$ORIGIN/..", *link_flags]
    built = library(f"tcsched.emulator._driver.{name}", f"tcsched/emulator/_driver/{name}", [*FLAGS, "-O1"], linking)
    built.depends += ["tcsched/emulator/_core/api.h", "tcsched/emulator/_driver/libcuda/driver.h"]
    return built


SUFFIXES = {"libcuda": ".so.1", "libcudart": ".so.13"}
LIBRARIES = [
    library("tcsched.emulator._libtcemu", "tcsched/emulator/_core", CORE_FLAGS, ["-pthread"]),
    mock_driver("libcuda", "_libtcemu.so", "-pthread", "-ldl", "-Wl,-Bsymbolic"),
    mock_driver("libcudart", "libcuda.so.1", "-Wl,--default-symver"),  # TVM asks for symbols of version libcudart.so.13
]


class BuildLibraries(build_ext):
    """Compiles only what changed, and swaps each library in whole, since a running process may have it mapped."""

    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split("."))) + SUFFIXES.get(fullname.split(".")[-1], ".so")

    def build_extension(self, ext: Extension) -> None:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(lambda source: self.compile_if_stale(ext, source), ext.sources))
        target = Path(self.get_ext_fullpath(ext.name))
        folders = [str(target.parent), str(target.parent.parent)]
        self.compiler.link_shared_object(
            objects, str(target), library_dirs=folders, extra_postargs=ext.extra_link_args, target_lang=ext.language
        )

    def compile_if_stale(self, ext: Extension, source: str) -> str:
        (target,) = self.compiler.object_filenames([source], output_dir=OBJECTS)
        newest = max(Path(path).stat().st_mtime for path in [source, *ext.depends, "setup.py"])
        if self.force or not Path(target).exists() or Path(target).stat().st_mtime < newest:
            self.compiler.compile([source], output_dir=OBJECTS, extra_postargs=ext.extra_compile_args)
        return target

    def copy_file(self, infile: str, outfile: str, *args: Any, **kwargs: Any) -> tuple[str, bool]:
        staged = Path(f"{outfile}.{os.getpid()}")
        shutil.copy(infile, staged)
        staged.replace(outfile)
        return outfile, True


setup(ext_modules=LIBRARIES, cmdclass={"build_ext": BuildLibraries})
