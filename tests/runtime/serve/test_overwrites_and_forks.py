"""A model stays the one that was compiled when its file is overwritten, and stays usable in a forked child."""

import multiprocessing
import pickle
import shutil
import threading

import numpy as np
import pytest

import tcsched
from tcsched._base.errors import Refused
from tcsched._base.locks import ForkSafeLock
from tcsched._runtime.model.manifest import read_manifest
from tcsched._runtime.serve.model import open_session
from tests.compiler.passes.models import model, nn, op
from tests.runtime.serve.models import assert_outputs, inputs_for, two_layers_in_numpy

X = np.array([-1, 2], "float32")


def test_a_model_whose_file_was_overwritten_never_runs_the_new_one(tmp_path):
    path, device = tmp_path / "model.so", {"device": "emulator"}
    negation = tcsched.compile(model(op.negative, X), "h100", path)
    shutil.copy(path, tmp_path / "kept.so")
    pickled, manifest = pickle.dumps(negation), read_manifest(path)
    loaded = pickle.loads(pickled)
    np.testing.assert_array_equal(loaded({"x": X}, **device)["output"], -X)

    relu = tcsched.compile(model(nn.relu, X), "h100", path)
    np.testing.assert_array_equal(relu({"x": X}, **device)["output"], [0, 2])
    np.testing.assert_array_equal(loaded({"x": X}, **device)["output"], -X)
    for stale in (negation, pickle.loads(pickled), pickle.loads(pickle.dumps(negation))):
        with pytest.raises(Refused, match=r"model\.so' has been overwritten.*output="):
            stale({"x": X}, **device)
    with pytest.raises(Refused, match="overwritten while it was being loaded"):
        open_session(path, manifest, "emulator", cuda_graph=True)

    shutil.copy(tmp_path / "kept.so", path)
    np.testing.assert_array_equal(negation({"x": X}, **device)["output"], -X)


def exit_code_of_forked(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(120)
    code = child.exitcode  # None if it hangs
    child.kill()
    return code


@pytest.mark.slow
def test_a_child_that_is_forked_during_another_threads_call_can_call_the_model(static, monkeypatch):
    inside, forked, inputs = threading.Event(), threading.Event(), inputs_for(0)

    def call():
        assert_outputs(loaded(inputs), two_layers_in_numpy(**inputs))

    with tcsched.load(static.path, "emulator") as loaded:
        process = loaded._session._process
        send = process.call

        def send_after_the_fork(*args):
            if not inside.is_set():
                inside.set()
                forked.wait()
            return send(*args)

        monkeypatch.setattr(process, "call", send_after_the_fork)
        thread = threading.Thread(target=call)
        thread.start()
        inside.wait()
        code = exit_code_of_forked(call)
        forked.set()
        thread.join()
        assert code == 0
        call()


def test_a_child_takes_the_locks_of_other_threads_and_releases_those_of_its_own():
    theirs, ours = ForkSafeLock(), ForkSafeLock()
    holder = threading.Thread(target=theirs.__enter__)
    holder.start()
    holder.join()

    def child():
        with theirs:
            ours.__exit__()

    with ours:
        assert exit_code_of_forked(child) == 0
