"""What `make demo` runs: tune, compile and run a sentence-embedding model, and compare it with onnxruntime.

It uses this machine's GPU if there is one. If not, it compiles for an A100 and runs that code in the emulator.
"""

import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tcsched

MODEL = "Xenova/all-MiniLM-L6-v2"
FOLDER = Path("build/demo")
TOKENS = 16
LEAST_COSINE = 0.999
SENTENCES = (
    "A man is playing a guitar on stage.",
    "The musician performs a song for the crowd.",
    "Heavy rain flooded the streets of the town.",
    "The storm left the roads under water.",
)


def tcsched_command(*args: object) -> None:
    words = [str(arg) for arg in args]
    print(f"\n$ tcsched {shlex.join(words)}", flush=True)
    if status := subprocess.run([sys.executable, "-m", "tcsched", *words]).returncode:
        sys.exit(status)


def has_gpu() -> bool:
    try:
        tcsched.space("dense:m=16,n=16,k=16", gpu="local")
    except tcsched.TcschedError as error:
        print(f"No GPU to use: {error}")
        return False
    return True


def tokenize(sentences: tuple[str, ...]) -> dict[str, np.ndarray]:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_truncation(TOKENS)
    tokenizer.enable_padding(length=TOKENS)
    encoded = tokenizer.encode_batch(list(sentences))
    return {
        "input_ids": np.array([each.ids for each in encoded], np.int64),
        "attention_mask": np.array([each.attention_mask for each in encoded], np.int64),
        "token_type_ids": np.array([each.type_ids for each in encoded], np.int64),
    }


def embeddings(hidden_states: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """For each sentence, the mean of its tokens' states as a unit vector."""
    total = (hidden_states * mask[..., None]).sum(axis=1)
    return total / np.linalg.norm(total, axis=1, keepdims=True)


def main() -> int:
    FOLDER.mkdir(parents=True, exist_ok=True)
    log, library, given, found = (FOLDER / name for name in ("tuned.jsonl", "minilm.so", "in.npz", "out.npz"))
    model, inputs = hf_hub_download(MODEL, "onnx/model.onnx"), tokenize(SENTENCES)
    np.savez(given, **inputs)
    gpu, device, trials = ("local", "gpu", 24) if has_gpu() else ("a100", "emulator", 4)

    # The model is float32, and tcsched narrows nothing unless it is asked to.
    options = ("--gpu", gpu, "--log", log, "--cast", "float16", "--shape", f"input_ids={len(SENTENCES)}x{TOKENS}")
    tcsched_command("tune", model, *options, "--trials", trials)
    tcsched_command("compile", model, *options, "-o", library)
    tcsched_command("run", library, "--inputs", given, "--outputs", found, "--device", device)

    (reference,) = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, inputs)
    ours = embeddings(np.load(found)["last_hidden_state"], inputs["attention_mask"])
    cosines = (ours * embeddings(reference, inputs["attention_mask"])).sum(axis=1)
    similarities = ours @ ours.T - np.eye(len(SENTENCES))
    print("\nEach sentence, and the one that is most like it:")
    for sentence, row in zip(SENTENCES, similarities, strict=True):
        print(f"  {sentence:45} {row.max():.2f}  {SENTENCES[row.argmax()]}")

    where = "this machine's GPU" if device == "gpu" else "the emulator, from code compiled for an A100"
    print(f"\nRan on {where}.")
    print(
        f"Lowest cosine with onnxruntime's float32 embeddings: {cosines.min():.6f} (must be at least {LEAST_COSINE})."
    )
    return 0 if cosines.min() >= LEAST_COSINE else 1


if __name__ == "__main__":
    sys.exit(main())
