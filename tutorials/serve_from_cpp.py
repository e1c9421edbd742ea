"""Compile a classifier, build serve_from_cpp.cpp against the pip packages, and run it on the files that you would ship.

It needs a C++17 compiler, and no GPU or CUDA toolkit: the program runs on the mock driver.
"""

import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx.numpy_helper
import onnx.parser

import tcsched

generator = np.random.default_rng(0)
w1, w2 = (generator.normal(0, 0.1, shape).astype("float32") for shape in ((64, 128), (128, 4)))
features = np.sin(np.arange(3 * 64)).reshape(3, 64)  # as the C++ program makes them
right = np.maximum(features @ w1, 0) @ w2

classifier = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["" : 18]>
    classifier (float[rows, 64] features) => (float[rows, 4] logits) {
        product = MatMul(features, w1)
        hidden = Relu(product)
        logits = MatMul(hidden, w2)
    }
""")
classifier.graph.initializer.extend([onnx.numpy_helper.from_array(w1, "w1"), onnx.numpy_helper.from_array(w2, "w2")])


def tcsched_cpp(*options: str) -> str:
    return subprocess.check_output([sys.executable, "-m", "tcsched", "cpp", *options], text=True)


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)

    # 1. Compile the model twice: as one file, and with its weights apart.
    options = {"shapes": {"features": "1..256x64"}, "cast": "float16"}
    tcsched.compile(classifier, "a100", folder / "whole.so", **options)
    tcsched.compile(classifier, "a100", folder / "code.so", weights=folder / "weights.safetensors", **options)

    # 2. Build the program. In a shell: c++ -O2 serve_from_cpp.cpp $(tcsched cpp) -o classify
    source = Path(__file__).with_suffix(".cpp")
    subprocess.run(["c++", source, *shlex.split(tcsched_cpp()), "-o", folder / "classify"], check=True)

    # 3. Ship these libraries with it. On an A100, LD_LIBRARY_PATH names only their folder.
    for library in tcsched_cpp("--files").splitlines():
        shutil.copy(library, folder)
    environment = tcsched.emulator.mock_driver_environment("a100")
    environment["LD_LIBRARY_PATH"] += f":{folder}"

    for files in (["whole.so"], ["code.so", "weights.safetensors"]):
        printed = subprocess.check_output(["./classify", *files], cwd=folder, env=environment, text=True)
        print(f"./classify {' '.join(files)}\n{printed}")
        logits, refusal = printed.splitlines()
        np.testing.assert_allclose(np.array(logits.split()[1:], float).reshape(right.shape), right, atol=5e-3)
        assert refusal.startswith("refused: axis 1 of the input 'features' must have size 64")
