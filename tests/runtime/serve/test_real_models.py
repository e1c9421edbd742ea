"""Pretrained models in service. The benchmarks of the same names give the figures."""

import importlib
import subprocess
import sys

import pytest

from tests.test_docs import ROOT

pytestmark = pytest.mark.full


def benchmark(name):
    pytest.importorskip("transformers")
    return importlib.import_module(f"benchmarks.serving.{name}")


def test_the_tutorial_generates_transformers_tokens_with_the_cache_on_the_device():
    generation = benchmark("generation")
    figures = generation.run(layers=2, gpu="a100")
    assert generation.passes(figures), figures
    assert figures["tensor_core_share"] > 0.99


def test_the_tutorial_runs_as_it_stands(tmp_path):
    pytest.importorskip("transformers")
    command = [sys.executable, ROOT / "tutorials" / "generate_text.py", "--layers", "1", "--tokens", "2"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "2 tokens" in done.stdout) == (0, True), done.stderr[-4000:]


@pytest.mark.parametrize("name", ["ResNet-50", "MiniLM", "dynamic MiniLM"])
def test_a_repeat_call_is_one_graph_launch_and_leaves_memory_flat(name):
    repeat_calls = benchmark("repeat_calls")
    figures = repeat_calls.run(name, "a100")
    assert repeat_calls.counts_pass(figures), figures


@pytest.mark.parametrize("name", ["ResNet-50", "MiniLM"])
def test_torch_compile_takes_the_whole_model_at_two_shapes(name):
    torch_compile = benchmark("torch_compile")
    figures = torch_compile.run(name)
    assert torch_compile.passes(figures), figures
