"""An ONNX model's output names, and the files that hold its weights."""

import os

import numpy as np
import onnx
import pytest

import tcsched
from tcsched._base.errors import Refused
from tcsched._compiler.frontend.load import load_model
from tcsched._compiler.graph.attributes import OUTPUT_NAMES
from tcsched._compiler.graph.exprs import LARGE_ELEMENTS
from tests.compiler.frontend.support import Net, assert_all_close, normal, on_cpu


def named_outputs():
    net = Net()
    x = net.input("x", normal(2, 3))
    for operator, name in (("Neg", "y"), ("Relu", "z"), ("Abs", "output_1")):
        net.nodes.append(onnx.helper.make_node(operator, [x], [name]))
    net.nodes.append(onnx.helper.make_node("SequenceConstruct", ["y", "z"], ["pair"]))
    net.nodes.append(onnx.helper.make_node("SequenceEmpty", [], ["none"]))
    return net


@pytest.mark.parametrize(
    ("listed", "names"),
    [
        ("y y z", "y output_1 z"),
        ("y y output_1", "y output_1_ output_1"),
        ("z pair y", "z output_1 output_2 y"),
        ("none pair y", "output_0 output_1 y"),
        ("pair", "output_0 output_1"),
        ("x y", "x y"),
    ],
)
def test_only_outputs_without_a_name_of_their_own_are_numbered(listed, names):
    assert list(load_model(named_outputs().model(*listed.split())).attrs[OUTPUT_NAMES]) == names.split()


@pytest.mark.slow
def test_each_name_gives_its_own_tensor(tmp_path):
    net = named_outputs()
    compiled, x = tcsched.compile(net.model("y", "y", "pair", "z"), "a100", tmp_path / "model.so"), net.feeds["x"]
    wanted = {"y": -x, "output_1": -x, "output_2": -x, "output_3": x.clip(0), "z": x.clip(0)}
    np.testing.assert_equal(compiled(net.feeds, device="emulator"), wanted)


LARGE, SMALL, BYTES = normal(LARGE_ELEMENTS), normal(3), np.array([-8, 3, 7], "int8")


def save(folder, location="model.data", *, with_lengths=True):
    """A large weight, small ones and a Constant node's tensor, in one file. It goes on after them."""
    net, data = Net(opset=21), bytearray()
    outputs = (
        net.op("Gather", LARGE, net.input("x", np.array([0, 77, -1]))),
        net.op("DequantizeLinear", BYTES, np.float32(2)),
        net.op("Constant", value=onnx.numpy_helper.from_array(SMALL)),
    )
    model = net.model(net.op("Sum", *outputs))
    for tensor in (*model.graph.initializer, model.graph.node[2].attribute[0].t):
        length = len(tensor.raw_data) if with_lengths else None
        onnx.external_data_helper.set_external_data(tensor, location, len(data), length)
        data += tensor.raw_data
        tensor.ClearField("raw_data")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    (folder / "model.data").write_bytes(data + bytes(64))
    return folder / "model.onnx", folder / "model.data"


def assert_right(path):
    ids = np.array([0, 77, -1])
    assert_all_close(on_cpu(load_model(path))(ids), [LARGE[ids] + 2 * BYTES.astype("float32") + SMALL])


def move_behind_link(file, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    file.rename(target)
    file.symlink_to(os.path.relpath(target, file.parent))


def test_external_data_without_lengths_and_with_a_hard_link(tmp_path):
    model, data = save(tmp_path / "model", with_lengths=False)
    os.link(data, tmp_path / "other.data")
    assert_right(model)


def test_external_data_in_the_hugging_face_cache(tmp_path):
    repository = tmp_path / "models--acme--net"
    model, data = save(repository / "snapshots" / "0123" / "onnx")
    move_behind_link(model, repository / "blobs" / "aa")
    move_behind_link(data, repository / "blobs" / "bb")
    assert_right(model)
    move_behind_link(repository / "blobs" / "bb", tmp_path / "blobs" / "cc" / "ccdd")  # shared between repositories
    assert_right(model)
    move_behind_link(tmp_path / "blobs" / "cc" / "ccdd", tmp_path / "private")
    with pytest.raises(Refused, match="a link to a file outside the model's folder"):
        load_model(model)


def test_external_data_beside_the_file_that_the_model_links_to(tmp_path):
    model, data = save(tmp_path / "view")
    for file in (model, data):
        move_behind_link(file, tmp_path / "store" / file.name)
    assert_right(model)


@pytest.mark.parametrize(
    ("location", "words"),
    [
        ("../private", "which is outside"),
        ("inner/../../private", "which is outside"),
        ("{folder}/private", "which is outside"),
        ("link", "a link to a file outside"),
        ("up/private", "a link to a file outside"),
        ("up/model/../private", "a link to a file outside"),
        ("loop", "no such file"),
        ("pipe", "no such file"),
        ("", "no such file"),
    ],
)
def test_external_data_is_a_plain_file_of_the_models_folder(tmp_path, location, words):
    model, data = save(tmp_path / "model", location.format(folder=tmp_path))
    data.rename(tmp_path / "private")
    for name, target in (("link", "../private"), ("up", ".."), ("loop", "loop")):
        model.with_name(name).symlink_to(target)
    os.mkfifo(model.with_name("pipe"))
    with pytest.raises(Refused, match=words):
        load_model(model)
