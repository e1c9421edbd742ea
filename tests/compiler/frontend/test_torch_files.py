"""A .pt2 file is data: nothing in it runs, and it needs no GPU. Each file here would at worst make a folder."""

import collections
import dataclasses
import io
import json
import os
import pickle
import sys
import zipfile

import pytest

from tcsched._base.errors import Refused
from tcsched._compiler.check.references import reference_outputs
from tcsched._compiler.frontend.load import load_model
from tests.compiler.frontend.support import assert_all_close, normal, on_cpu

torch = pytest.importorskip("torch")

from tests.compiler.frontend.torch_support import exported, in_pytorch  # noqa: E402

X, GRAPH, WEIGHTS = normal(4, 3), "models/model.json", "data/weights/model_weights_config.json"
LOAD_IT = "load it in Python with torch.export.load"


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.shift = torch.nn.Linear(3, 2), torch.arange(4.0)[2:]

    def forward(self, x):
        return self.layer(x) + self.shift + torch.ones(2, device=x.device)


class MakesFolder:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


def members_of(program):
    torch.export.save(program, file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


@pytest.fixture(scope="module")
def program():
    return torch.export.export(Net(), (torch.from_numpy(X),), dynamic_shapes=({0: torch.export.Dim.AUTO},))


@pytest.fixture
def members(program):
    return members_of(program)


@pytest.fixture
def folder(tmp_path):
    yield tmp_path / "made"
    assert not (tmp_path / "made").exists()


def written(tmp_path, members, root="net/"):
    with zipfile.ZipFile(tmp_path / "net.pt2", "w") as archive:
        for name, content in members.items():
            archive.writestr(root + name, content)
    return tmp_path / "net.pt2"


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def edit(members, member, change):
    change(content := json.loads(members[member]))
    members[member] = json.dumps(content).encode()


def assert_right(path):
    """The check's reference runs the program too."""
    wanted = in_pytorch(Net(), X)
    assert_all_close(on_cpu(load_model(path))(X), wanted, 1e-6)
    assert_all_close(reference_outputs(path, None, {"x": X})[1], wanted, 0)


def test_what_a_compiler_does_not_need_is_not_read(tmp_path, members, folder, monkeypatch):
    members["data/sample_inputs/model.pt"] = saved(((MakesFolder(folder),), {}))
    members["data/aotinductor/model/model.wrapper.so"] = b"not a library"
    (tmp_path / "makes_folder.py").write_text(f"import os; os.mkdir({str(folder)!r})")
    monkeypatch.syspath_prepend(tmp_path)

    def name_a_module(content):
        signature = content["graph_module"]["module_call_graph"][0]["signature"]
        protocol, leaf = json.loads(signature["out_spec"])
        key = json.dumps([{"__enum__": True, "fqn": "makes_folder:Kind", "name": "A"}])
        context = {"default_factory_module": "makes_folder", "default_factory_name": "make", "dict_context": ["a"]}
        inner = {"type": "builtins.dict", "context": key, "children_spec": [leaf]}
        tree = {"type": "collections.defaultdict", "context": context, "children_spec": [inner]}
        signature["out_spec"] = json.dumps([protocol, tree])

    edit(members, GRAPH, name_a_module)
    assert_right(written(tmp_path, members))
    assert "makes_folder" not in sys.modules


@pytest.mark.parametrize("path_name", ["weight_0", "tensor_0", "custom_obj_0", "opaque_obj_0"])
def test_a_pickled_weight_or_object_is_refused(tmp_path, members, folder, path_name):
    kind, is_tensor = "weights" if "weight" in path_name else "constants", "obj" not in path_name
    members[f"data/{kind}/{path_name}"] = (saved if is_tensor else pickle.dumps)(MakesFolder(folder))

    def pickle_one(content):
        entry = next(iter(content["config"].values()))
        entry.update(path_name=path_name, use_pickle=True, tensor_meta=entry["tensor_meta"] if is_tensor else None)

    edit(members, f"data/{kind}/model_{kind}_config.json", pickle_one)
    with pytest.raises(Refused, match=f"as a pickle.*{LOAD_IT}"):
        load_model(written(tmp_path, members))


@pytest.mark.parametrize("release", ["2.7", "2.8"])
def test_older_layouts_are_read_without_unpickling_objects(tmp_path, program, members, folder, release):
    graph, weights, constants, root = {
        "2.7": ("serialized_exported_program.json", "serialized_state_dict.pt", "serialized_constants.pt", ""),
        "2.8": (GRAPH, "data/weights/model.pt", "data/constants/model.pt", "net/"),
    }[release]
    older = {graph: members[GRAPH], weights: saved(program.state_dict), constants: saved(program.constants)}
    assert_right(written(tmp_path, older, root))
    for member in (weights, constants):
        with pytest.raises(Refused, match=LOAD_IT):
            load_model(written(tmp_path, older | {member: saved({"layer.bias": MakesFolder(folder)})}, root))


@pytest.mark.parametrize(
    ("original", "changed"),
    [
        ('"expr_str": "', '"expr_str": "{make} or '),
        ('"expr_str": "', '"expr_str": "Abs(\\"{make}\\") + '),
        ('"linear"', '"linear = {make}; linear"'),
        ('"forward_arg_names": ["x"]', '"forward_arg_names": ["x={make}"]'),
        ('"layer.bias"', '"layer.bias\\" if {make} else \\"bias"'),
        ("torch.ops.aten.ones.default", "torch.os.mkdir"),
        ("torch.ops.aten.ones.default", "torch.ops.aten.from_file.default"),
    ],
)
def test_text_that_pytorch_would_run_is_refused(tmp_path, members, folder, original, changed):
    text = members[GRAPH].decode()
    assert original in text
    members[GRAPH] = text.replace(original, changed.format(make=f"__import__('os').mkdir('{folder}')"))
    with pytest.raises(Refused, match=LOAD_IT):
        load_model(written(tmp_path, members))


@pytest.mark.parametrize(
    "name",
    ["aten.ones.newer", "aten.newer.default", "quantized_decomposed.embedding_byte.default", "torchao.op.default"],
)
def test_an_operator_that_is_not_registered_is_named(tmp_path, members, name):
    members[GRAPH] = members[GRAPH].replace(b"aten.ones.default", name.encode())
    with pytest.raises(Refused, match=f"calls 'torch.ops.{name}'.*{LOAD_IT}"):
        load_model(written(tmp_path, members))


def test_a_guard_is_never_run(tmp_path, members, folder):
    edit(members, GRAPH, lambda content: content.update(guards_code=[f"__import__('os').mkdir('{folder}')"]))
    path = written(tmp_path, members)
    with pytest.raises(Refused, match="cannot check"):
        load_model(path)
    reference_outputs(path, None, {"x": X})


def on_a_gpu(members):
    cpu, gpu = b'{"type": "cpu", "index": null}', b'{"type": "cuda", "index": 1}'
    assert cpu in members[GRAPH]
    return {name: each.replace(cpu, gpu) if name.endswith(".json") else each for name, each in members.items()}


def test_a_file_from_a_gpu_needs_none(tmp_path, members):
    assert_right(written(tmp_path, on_a_gpu(members)))


def test_a_view_that_fits_only_a_gpu_kernels_result(tmp_path):
    def function(x):
        return (x * 2).T.contiguous().view(-1)

    program = exported(function, X)
    (copy,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten.contiguous.default)
    copy.replace_all_uses_with(copy.args[0])  # as where the result lay so already
    program.graph.erase_node(copy)
    run = on_cpu(load_model(written(tmp_path, on_a_gpu(members_of(program)))))
    assert_all_close(run(X), in_pytorch(function, X), 0)


def test_a_gpus_autocast_is_not_traced_on_the_cpu(tmp_path):
    def function(x):
        with torch.autocast("cpu"):
            return x @ x.T

    members = on_a_gpu(members_of(exported(function, X)))
    members[GRAPH] = members[GRAPH].replace(b'"as_string": "cpu"', b'"as_string": "cuda"')
    with pytest.raises(Refused, match=f"autocast.*{LOAD_IT}"):
        load_model(written(tmp_path, members))


@pytest.mark.slow
def test_every_kind_of_weight_and_subgraph_is_read(tmp_path):
    class Varied(torch.nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.first, self.tied = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
            self.tied.weight = self.first.weight
            self.register_buffer("unsaved", torch.randn(3, 2).bfloat16().T[1], persistent=False)
            self.register_buffer("nothing", torch.empty(0))

        def forward(self, x, *, scale):
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                y = self.tied(self.first(x)) + self.unsaved.float() + self.nothing.sum()
            y = torch.vmap(lambda row: row * row.sum())(y) * scale / x.shape[0] ** 0.5
            return {"either": torch.cond(x.sum() > 0, torch.sin, torch.cos, (y,)), "none": None}

    net, x, free = Varied(), torch.from_numpy(X), {"x": {0: torch.export.Dim.AUTO}, "scale": None}
    program = torch.export.export(net, (x,), {"scale": 2}, dynamic_shapes=free)
    run = on_cpu(load_model(written(tmp_path, on_a_gpu(members_of(program)))))
    assert_all_close(run(X), in_pytorch(lambda x: net(x, scale=2)["either"], X), 1e-5)


def test_weights_that_were_saved_without_values_are_not_zeros(tmp_path, members):
    with pytest.raises(Refused, match="has no values"):
        load_model(written(tmp_path, members | {"data/weights/weight_0": b""}))


def test_inputs_of_classes_that_are_not_installed(tmp_path):
    pytree = torch.utils._pytree
    Batch, Pair = dataclasses.make_dataclass("Batch", ["pair"]), collections.namedtuple("Pair", "first second")
    torch.export.register_dataclass(Batch, serialized_type_name="absent_library.Batch")
    pytree._register_namedtuple(Pair, serialized_type_name="absent_library.Pair")

    class Branching(torch.nn.Module):
        def forward(self, batch):
            return batch.pair.first.sum() * (2 if len(batch.pair.second) > 0 else 3) + batch.pair.second

    program = torch.export.export(Branching(), (Batch(Pair(torch.ones(2), torch.ones(3))),))
    program._example_inputs = None  # local classes cannot be pickled
    members = members_of(program)
    pytree._deregister_pytree_node(Batch)
    assert_all_close(
        on_cpu(load_model(written(tmp_path, members)))(normal(2), normal(3)), [normal(2).sum() * 2 + normal(3)]
    )
