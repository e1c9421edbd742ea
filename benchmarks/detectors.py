"""Detectors with their suppression in the graph, beside onnxruntime. No figure is a time.

    python -m benchmarks.detectors [HEAD ...]    # each head on 8,400 boxes of 80 classes
    python -m benchmarks.detectors --whole       # with the YOLO-style network before it, at 640×640

Each is compiled for an A100 and run on the mock driver, which counts the GPU memory and the warp instructions. It exits
with 1 if an output differs, or if the memory is over its target.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import tcsched
from benchmarks.families.detections import HEADS, LEAST_SCORE, Detector, as_onnx, candidates
from benchmarks.families.vision import Yolo, calibrated, photograph
from tcsched._cuda.gpus import GPUS
from tcsched._runtime.serve.emulated import _process_for
from tcsched._tools.cli.common import print_table
from tcsched.emulator._driver import driver_counts, warp_instructions

BOXES, CLASSES, SIDE = 8400, Yolo.CLASSES, 640
SHARE_THAT_PASSES = 0.002  # of the scores, which is about 1,300 an image
MOST_BYTES = 64e6
TOLERANCE = 1e-4  # of a whole network's values. A head alone must be exact


class Network(torch.nn.Module):
    """Its seeded weights give every box a score near 0.5, so the scores are spread until few pass, as when trained."""

    def __init__(self, image: np.ndarray) -> None:
        super().__init__()
        self.yolo = calibrated(Yolo(), 160)
        with torch.no_grad():
            logits = self.yolo(torch.from_numpy(image))[1].logit()
            gain = float(4 / logits.std())
            passing = gain * float(logits.quantile(1 - SHARE_THAT_PASSES))
            for last in (head[-1] for head in self.yolo.heads):
                last.weight[-CLASSES:] *= gain
                last.bias[-CLASSES:] *= gain
                last.bias[-CLASSES:] += np.log(LEAST_SCORE / (1 - LEAST_SCORE)) - passing

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        return [each.transpose(1, 2) for each in self.yolo(images)]


def measured(detector: Detector, feeds: dict[str, np.ndarray], tolerance: float) -> tuple[object, ...]:
    model, process = as_onnx(detector, feeds, opset_version=17), _process_for(GPUS["a100"])
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    with tempfile.TemporaryDirectory() as folder:
        library = tcsched.compile(model, "a100", Path(folder, "model.so"))
        with tcsched.load(library.path, "emulator") as loaded:
            instructions, idle = process.call(warp_instructions), process.call(driver_counts)
            found, launches = list(loaded(feeds).values()), sum(loaded._session.launches.values())
            instructions, counts = process.call(warp_instructions) - instructions, process.call(driver_counts) - idle
    nbytes = counts["bytes_in_use"] - sum(each.nbytes for each in feeds.values())
    agrees = all(
        ours.shape == theirs.shape and np.allclose(ours, theirs, tolerance, tolerance)
        for ours, theirs in zip(found, expected, strict=True)
    )
    detections = np.count_nonzero(found[0].reshape(-1, found[0].shape[-1]).any(1))
    planned = library.report["memory"]["workspace"]
    verdict = "differs" if not agrees else "met" if max(nbytes, planned) < MOST_BYTES else "missed"
    millions = (f"{each / 1e6:.1f}" for each in (instructions, planned, nbytes))
    return f"{detections:,}", launches, *millions, verdict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("heads", nargs="*", help=f"some of: {' '.join(HEADS)}")
    parser.add_argument("--whole", action="store_true", help="put the network before each head")
    parser.add_argument("--images", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.heads) - set(HEADS):
        parser.error(f"there is no head {min(unknown)!r}")
    if options.whole:
        feeds = {"images": photograph(SIDE, SIDE, options.images)}
        network, tolerance = Network(feeds["images"][:1]), TOLERANCE
    else:
        feeds, network, tolerance = candidates(options.images, BOXES, CLASSES, SHARE_THAT_PASSES), None, 0
    heads = options.heads or (["padded"] if options.whole else HEADS)
    rows = [(name, *measured(Detector(HEADS[name], network), feeds, tolerance)) for name in heads]
    titles = "head", "detections", "launches", "million instructions", "reported MB", "measured MB", "target"
    print_table(titles, rows)
    sys.exit(any(row[-1] != "met" for row in rows))


if __name__ == "__main__":
    main()
