"""The serving tests' models, each with its exact result in NumPy."""

import numpy as np

from tcsched._runtime.model.manifest import seal
from tests.compiler.passes.models import const, integers, named, nn, op

ROWS = 24
FIRST, SECOND = integers(64, 64, limit=1), integers(64, 64, seed=1, limit=1)


def two_layers(x, y):
    hidden = named(nn.relu(op.matmul(x, const(FIRST))))
    return op.matmul(hidden, const(SECOND)) + y, op.max(hidden, 1)


def two_layers_in_numpy(x, y):
    hidden = np.maximum(x.astype(float) @ FIRST, 0)
    return {"output_0": hidden @ SECOND + y, "output_1": hidden.max(1)}


def decoder(x, y):
    """A cache that grows, one of the inputs as it is, and an empty tensor."""
    return op.concat([x, op.matmul(y, const(FIRST))]), x, op.strided_slice(y, [1], [0], [0])


def decoder_in_numpy(x, y):
    return {"output_0": np.concatenate([x, y.astype(float) @ FIRST]), "output_1": x, "output_2": y[:, :0]}


def inputs_for(seed, rows=ROWS, new_rows=ROWS):
    return {"x": integers(rows, 64, seed=seed, limit=1), "y": integers(new_rows, 64, seed=seed + 100, limit=1)}


def write_without_barriers(library, path):
    content = library.read_bytes()
    assert b"bar.sync" in content
    path.write_bytes(content.replace(b"bar.sync", b"//r.sync"))
    seal(path)


def assert_outputs(found, wanted):
    assert list(found) == list(wanted)
    for name, right in wanted.items():
        value = found[name]
        array = value.host() if hasattr(value, "host") else value.numpy() if hasattr(value, "numpy") else value
        assert (array.dtype, array.shape) == (np.float16, right.shape)
        np.testing.assert_array_equal(array, right)
