"""The pack's file: a Python zip application that also holds a manifest, kernels and whole models."""

import dataclasses
import json
import lzma
import threading
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tcsched._base.errors import Failed, Refused
from tcsched._base.files import refuse_device
from tcsched._base.sizes import Size, product, symbol
from tcsched._cuda.driver import DEFAULT_CUDA
from tcsched._cuda.gpus import Gpu
from tcsched._runtime.kernel import Config, Kernel, from_json, kernel_from_json, kernel_to_json, to_json
from tcsched._runtime.program import Argument, Launch, Program, Scalar
from tcsched._search.log.record import config_key
from tcsched._search.pack.models.records import RUNTIME_FOLDER, PackedModel
from tcsched._search.tuner.measurer import Trial
from tcsched._search.tuner.portable import add_code
from tcsched._workloads.records import Workload
from tcsched._workloads.samples import reference_of
from tcsched._workloads.spec import as_workload

PACK_FORMAT = 3
_MANIFEST = "pack.json"
_MAIN = """\
import sys

if sys.version_info < (3, 10):
    sys.exit("tcsched: a pack needs Python 3.10 or later.")

from tcsched._search.pack.main import main

sys.exit(main())
"""
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, KeyError, TypeError, ValueError, EOFError, RuntimeError)


class PackWriter:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._workloads: list[dict[str, Any]] = []
        self._models: list[dict[str, Any]] = []

    def add(self, count: int, candidates: Sequence[tuple[Trial, Kernel]]) -> None:
        """One workload's candidates, the most promising first. They are much alike, so they are compressed together."""
        name = f"kernels/{len(self._workloads)}.json.xz"
        kernels = [kernel_to_json(_without_source(kernel)) for _, kernel in candidates]
        self._archive.writestr(name, lzma.compress(json.dumps(kernels).encode()))
        listed = [{"config": trial.config, "estimate": trial.estimate} for trial, _ in candidates]
        workload = str(candidates[0][0].workload)
        self._workloads.append({"workload": workload, "count": count, "kernels": name, "candidates": listed})

    def add_model(self, model: PackedModel, files: Mapping[str, bytes]) -> None:
        self._models.append(dataclasses.asdict(model))
        for name, content in files.items():
            self._archive.writestr(f"{model.folder}/{name}", content, zipfile.ZIP_LZMA)

    def add_runtime(self, libraries: Sequence[Path]) -> None:
        for library in libraries:
            self._archive.writestr(f"{RUNTIME_FOLDER}/{library.name}", library.read_bytes(), zipfile.ZIP_DEFLATED)

    def finish(self, gpu: Gpu, versions: Mapping[str, str], template_versions: Mapping[str, int]) -> None:
        manifest = {
            "format": PACK_FORMAT,
            "gpu": dataclasses.asdict(gpu),
            "versions": versions,
            "template_versions": template_versions,
            "workloads": self._workloads,
            "models": self._models,
        }
        self._archive.writestr(_MANIFEST, json.dumps(manifest), zipfile.ZIP_DEFLATED)
        self._archive.writestr("__main__.py", _MAIN)
        add_code(self._archive)


class Pack:
    """A pack's data, which a measurer uses as its builder. Reading it runs none of the Python that the pack holds."""

    width = 1

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._loaded: tuple[Workload, dict[object, Kernel]] | None = None
        refuse_device(path)
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():  # found later, damage would be logged as the candidates' failure
                    raise zipfile.BadZipFile
                manifest = json.loads(archive.read(_MANIFEST))
            newer = manifest["format"] > PACK_FORMAT
            if not newer:
                self._read(manifest)
        except OSError as error:
            raise Refused(f"cannot read the pack {path}: {error.strerror}.") from None
        except _DAMAGE:
            raise Refused(f"{path} is not a pack, or is damaged. Make one with `tcsched pack`.") from None
        if newer:
            raise Refused(
                f"{path} has format {manifest['format']}, and this tcsched reads format {PACK_FORMAT}. "
                "Upgrade tcsched, or run the pack itself with Python."
            )

    def _read(self, manifest: dict[str, Any]) -> None:
        self._format: int = manifest["format"]
        self.gpu = Gpu(**manifest["gpu"])
        self.versions: dict[str, str] = manifest["versions"]
        self.cuda = int(self.versions.get("nvrtc", str(DEFAULT_CUDA)).partition(".")[0])
        self.template_versions: dict[str, int] = manifest["template_versions"]
        self.models = list(map(PackedModel.from_json, manifest.get("models", ())))
        self._entries = {as_workload(entry["workload"]): entry for entry in manifest["workloads"]}
        self.counts = {workload: entry["count"] for workload, entry in self._entries.items()}
        self.trials = {
            workload: [Trial(workload, one["config"], one["estimate"]) for one in entry["candidates"]]
            for workload, entry in self._entries.items()
        }

    def unpack_models(self, folder: Path) -> None:
        """With the runtime that they need."""
        wanted = {RUNTIME_FOLDER, *(model.folder for model in self.models)}
        try:
            with zipfile.ZipFile(self.path) as archive:
                archive.extractall(folder, [name for name in archive.namelist() if name.rpartition("/")[0] in wanted])
        except OSError as error:
            raise Failed(
                f"cannot unpack the models in {folder}: {error.strerror}. TMPDIR names another folder."
            ) from None

    def build(self, workload: Workload, config: Config) -> Kernel:
        with self._lock:
            if self._loaded is None or self._loaded[0] != workload:
                self._loaded = workload, {config_key(kernel.config): kernel for kernel in self._kernels(workload)}
            return self._loaded[1][config_key(config)]

    def _kernels(self, workload: Workload) -> list[Kernel]:
        try:
            with zipfile.ZipFile(self.path) as archive:
                stored = lzma.decompress(archive.read(self._entries[workload]["kernels"]))
            read = kernel_from_json if self._format == PACK_FORMAT else _from_formats_1_and_2
            return list(map(read, json.loads(stored)))
        except (OSError, *_DAMAGE) as error:
            raise Refused(f"{self.path} is damaged ({error}). Copy it again.") from None

    def close(self) -> None:
        self._loaded = None


def _without_source(kernel: Kernel) -> Kernel:
    return dataclasses.replace(kernel, program=dataclasses.replace(kernel.program, source=""))


def _from_formats_1_and_2(data: dict[str, Any]) -> Kernel:
    """A grid was numbers, or else a tiling of sizes. Each size was a scale times linear functions of the extents."""

    def factor(old: Any) -> Size:
        if isinstance(old, str):
            return symbol(old)
        return (symbol(old["key"]) * old["multiplier"] + old["offset"]) // old["divisor"]

    def size(old: Any) -> Size:
        return old if isinstance(old, int) else product([old["scale"], *map(factor, old["names"])])

    def argument(old: dict[str, Any]) -> Argument:
        return Scalar(symbol(old["key"])) if old["kind"] == "Extent" else from_json(old)

    def launch(old: dict[str, Any]) -> Launch:
        tiling = [(size(each), tile) for each, tile in old["tiling"]] or [(old["grid"][0], 1)]
        args = tuple(map(argument, old["args"]))
        return Launch.over_tiles(old["name"], tiling, tuple(old["block"]), old["shared_bytes"], args)

    program = Program(data.pop("source"), tuple(map(launch, data.pop("launches"))), data.pop("workspace_bytes"))
    resources = {"kind": "Resources", **data["resources"]}
    kernel = kernel_from_json({**data, "program": to_json(program), "resources": resources})
    if "%nctaid.x" not in kernel.ptx:  # only a persistent kernel reads its grid's size, and format 1 has no other sign
        return kernel
    tiles = reference_of(kernel.workload).tiles(kernel.config).count * kernel.config["split_k"]
    gemm = dataclasses.replace(program.launches[0], grid=(tiles, 1, 1))
    return kernel.with_first_launch(grid=gemm.persistent().grid)
