"""An ONNX model's library in the emulator, with what its calls launch and hold."""

import tcsched
from tcsched._runtime.model.manifest import read_manifest
from tcsched._runtime.model.usage import launches_of, memory_of
from tcsched._runtime.serve import emulated
from tests.compiler.frontend.support import assert_all_close, run_onnxruntime


def open_axes(model):
    """Each input's shape as the model declares it."""
    dims = {each.name: each.type.tensor_type.shape.dim for each in model.graph.input}
    return {name: [dim.dim_param or dim.dim_value for dim in own] for name, own in dims.items() if own}


def _graphs_and_workspace(key):
    session = emulated._SESSIONS[key]
    return len(session.graphs), session.library.memory.workspace_bytes


class Library:
    def __init__(self, model, folder, tolerance=1e-5, gpu="a100", **options):
        library = tcsched.compile(model, gpu, folder / "model.so", **{"shapes": open_axes(model), **options})
        self.model, self.report, self.tolerance = model, library.report, tolerance
        self.manifest = read_manifest(library.path)
        self._loaded = tcsched.load(library.path, "emulator", weights=library.weights)

    def __call__(self, **feeds):
        return list(self._loaded(feeds).values())

    def launches(self, **feeds):
        """By kernel, of a call that agrees with onnxruntime."""
        wanted = run_onnxruntime(self.model, feeds)
        flat = [array for each in wanted for array in (each if isinstance(each, list) else [each])]
        assert_all_close(self(**feeds), flat, self.tolerance)
        return self._loaded._session.launches

    def listed_launches(self, **sizes):
        return sum(launches_of(self.manifest, call, sizes) for call in self.manifest.calls)

    def listed_workspace(self, **sizes):
        return memory_of(self.manifest, sizes)["workspace"]

    def graphs(self):
        return self._on_the_mock_driver()[0]

    def workspace(self):
        return self._on_the_mock_driver()[1]

    def _on_the_mock_driver(self):
        return self._loaded._session._process.call(_graphs_and_workspace, self._loaded._session._key)
