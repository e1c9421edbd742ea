"""`--check`: running a compiled model and its source on the same inputs."""

import dataclasses
import functools
import warnings
from typing import Any

import tvm

from tcsched._base.errors import Failed, TcschedWarning
from tcsched._base.steps import begin_step
from tcsched._compiler.build import Build
from tcsched._compiler.check.diagnosis import Diagnosis
from tcsched._compiler.check.headroom import near_limit
from tcsched._compiler.check.layer_map import LayerMap
from tcsched._compiler.check.messages import warning_text
from tcsched._compiler.check.rebuilds import Attempt, Rebuilds, compare_outputs
from tcsched._compiler.check.references import Source, reference_calls
from tcsched._compiler.check.runs import Library, first_run
from tcsched._compiler.check.source_layers import SourceLayers
from tcsched._compiler.check.ties import judged
from tcsched._compiler.check.tolerance import tolerance_for
from tcsched._compiler.frontend.signature import CONVERSION_ERRORS, cause
from tcsched._runtime.serve.model import why_no_gpu


class Check:
    """It is made from the imported module, before the build uses that up. `given` has the inputs, or is True."""

    def __init__(self, build: Build, mod: tvm.IRModule, given: Any) -> None:
        self._build, self._given = build, given
        self._layers, self._tolerance = LayerMap(mod), tolerance_for(mod)
        self._tolerance_of_floats = tolerance_for(mod, only_floats=True)

    def report_on(self, library: Library) -> dict[str, Any]:
        build, manifest, tolerance = self._build, library.manifest, self._tolerance
        source = Source(build.model, build.shapes, build.state)
        device = "emulator" if why_no_gpu(build.gpu.arch) else "gpu"
        # The library runs first, since it names the layer of a bad index, and a reference may crash on a zero divisor.
        calls, found = first_run(library, device, self._given)
        begin_step("running the source model")
        reference, wanted = reference_calls(source, calls.inputs, calls.first_state.items(), manifest.written_inputs)
        if len(found[0]) != len(wanted[0]):
            raise Failed(f"the compiled model has {len(found[0])} outputs, and {reference} gives {len(wanted[0])}.")
        outputs = compare_outputs(found, wanted, tolerance)
        attempt = Attempt(build, self._layers, manifest, tolerance, self._tolerance_of_floats, found, outputs)
        rebuilds = Rebuilds(calls, wanted, library.path)
        source_layers = functools.cache(lambda: SourceLayers(source, calls, self._layers))
        attempt, ties = judged(attempt, source_layers, rebuilds)
        report: dict[str, Any] = {
            "ok": attempt.ok,
            "reference": reference,
            "device": device,
            "tolerance": tolerance,
            "outputs": [dataclasses.asdict(output) for call in attempt.outputs for output in call],
            **ties,
            "fault": None,
            "near_limit": [],
            "undiagnosed": None,
        }
        if attempt.ok and not self._layers.narrowed:
            return report
        try:
            if attempt.ok:
                report["near_limit"] = near_limit(attempt, source_layers())
            else:
                report["fault"] = Diagnosis(attempt, source_layers(), rebuilds).fault()
        except CONVERSION_ERRORS as error:  # the verdict stands without it
            report["undiagnosed"] = cause(error)
        if attempt.ok and (warning := warning_text(report)):
            warnings.warn(warning, TcschedWarning, stacklevel=3)
        return report
