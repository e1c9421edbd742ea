"""Seeded pairs for each variant that a draw from the whole space would seldom reach."""

from dataclasses import replace

import pytest

import tcsched
from tcsched._kernels.templates.gemm.copies import copy_kind
from tcsched._kernels.templates.mma.registers import held_inputs
from tcsched._kernels.templates.warp_specialized.plan import staged_residual
from tcsched._kernels.templates.wgmma.plan import output_boxes, shared_layout
from tcsched._workloads.gemm.views import view_of
from tcsched._workloads.spec import as_workload
from tests.kernels.support import assert_right, random_pair

QUICK, FULL = 1, 20


def reloads_its_staging_buffers(view, config):
    buffers = shared_layout(view, config).buffers
    return staged_residual(view, config) and len(output_boxes(view, config)) > buffers


def has_residual(view):
    return any(access.tensor.name == "residual" for access in view.epilogue_inputs)


VARIANTS = {
    "split-K": ("wmma", lambda view, config: config["split_k"] > 1),
    "a residual in registers": ("mma", lambda view, config: "residual" in held_inputs(view, config)),
    "a prefetched residual": (
        "mma",
        lambda view, config: has_residual(view) and config["split_k"] == 1 and not held_inputs(view, config),
    ),
    "operands through registers": ("mma", lambda view, config: not copy_kind(*view.operands[0]).is_async),
    "ping-pong": ("wgmma", lambda view, config: config["tiles_in_flight"] == 2),
    "192 rows": ("wgmma", lambda view, config: config["block_m"] == 192),
    "boxes of several widths": ("wgmma", lambda *kernel: len({box.columns for box in output_boxes(*kernel)}) > 1),
    "a residual by TMA": ("wgmma", staged_residual),
    "a residual in several loads": ("wgmma", reloads_its_staging_buffers),
}


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.full] * (n >= QUICK)) for n in range(FULL)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_random_pair_of_a_variant_matches_numpy(variant, seed):
    template, is_one = VARIANTS[variant]
    views = {}

    def wanted(spec, config):
        if spec not in views:
            views[spec] = view_of(as_workload(spec))
        return is_one(views[spec], config)

    kernel = tcsched.build(*random_pair(template, f"{variant} {seed}", wanted))
    # On a few SMs, a persistent block takes several tiles even of a small shape.
    assert_right(replace(kernel, gpu=replace(kernel.gpu, sms=(1 + seed % 3) * kernel.launches[0].cluster)))
