"""Logs made by hand."""

import json

from tcsched._cuda.gpus import resolve_gpu
from tcsched._kernels.templates.registry import TEMPLATES
from tcsched._search.log.record import Record

SPEC = "dense:m=256,n=256,k=256"


def config(block_m=64, template="mma", **others):
    common = {"block_n": 64, "block_k": 32, "warps_m": 2, "warps_n": 2, "stages": 2, "split_k": 1}
    own = {"fragment_m": 16} if template == "wmma" else {}
    return {"template": template, "block_m": block_m, **common, **own, **others}


def record(tile=None, seconds=1e-5, *, gpu="a100", origin="measured", status="ok", workload=SPEC, **others):
    tile = tile or config()
    known = TEMPLATES.get(tile["template"])
    fields = {"template_version": known.version if known else 1, "cubin_sha256": "00", **others}
    fields["arch"] = fields.get("arch") or resolve_gpu(gpu).arch
    seconds = seconds if status == "ok" else None
    return Record(workload=workload, gpu=gpu, config=tile, origin=origin, status=status, seconds=seconds, **fields)


def write(path, *records):
    path.write_text("".join(f"{one if isinstance(one, str) else one.to_line()}\n" for one in records))
    return path


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
