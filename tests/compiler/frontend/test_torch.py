"""Imported torch.export programs against PyTorch."""

import dataclasses

import pytest
from tvm import relax

import tcsched
from tcsched._base.errors import Refused
from tcsched._compiler.check.references import reference_outputs
from tcsched._compiler.frontend.load import load_model
from tests.compiler.frontend.support import assert_all_close, gemm_dtypes, normal, on_cpu

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional
pytree = pytest.importorskip("torch.utils._pytree")


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class TinyVision(nn.Module):
    """Convolutions with batch norm and a residual, then attention over the patches."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.MaxPool2d(2))
        self.stem[1].running_var.uniform_(0.5, 2)
        self.block, self.norm = nn.Conv2d(16, 16, 1, bias=False), nn.LayerNorm(16)
        self.qkv, self.head = nn.Linear(16, 48), nn.Linear(16, 8)

    def forward(self, pixels):
        x = self.stem(pixels)
        y = self.block(x)
        y += x
        tokens = self.norm(y.flatten(2).transpose(1, 2))
        query, key, value = self.qkv(tokens).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        return self.head(functional.gelu(mixed)[:, 0])


def expected(model, x):
    with torch.no_grad():
        result = model(torch.from_numpy(x))
    return [one.numpy() for one in (result if isinstance(result, tuple) else [result])]


def export(model, x, **options):
    return torch.export.export(model, (torch.from_numpy(x),), **options)


def check(function, x, tolerance=1e-5, **options):
    model = Function(function)
    assert_all_close(on_cpu(load_model(export(model, x, **options)))(x), expected(model, x), tolerance)


def test_a_half_model_from_a_file_with_a_dynamic_batch(tmp_path):
    model, x = TinyVision().eval().half(), normal(2, 3, 12, 12, dtype="float16")
    program = export(model, x, dynamic_shapes=({0: torch.export.Dim("batch", max=16)},))
    torch.export.save(program, tmp_path / "tiny.pt2")
    mod = load_model(tmp_path / "tiny.pt2")
    assert list(mod.attrs["tcsched.inputs"]) == ["pixels"]
    assert [dtypes[:2] for dtypes in gemm_dtypes(mod)] == [("float16", "float16")] * 6
    compiled, x = tcsched.compile(mod, "a100", tmp_path / "tiny.so"), normal(3, 3, 12, 12, dtype="float16")
    assert compiled.report["tensor_core_share"] == 1
    assert_all_close([compiled({"pixels": x}, device="emulator")["output"]], expected(model, x), 1e-2)
    with pytest.raises(Refused, match="takes 1 to 16"):
        load_model(program, {"pixels": (17, 3, 12, 12)})


def test_a_file_whose_results_are_of_a_class_that_is_not_installed(tmp_path):
    @dataclasses.dataclass
    class Output:
        hidden: torch.Tensor
        more: tuple

    name, x = "absent_library.Output", normal(3, 4)
    torch.export.register_dataclass(Output, serialized_type_name=name)
    torch.export.save(export(Function(lambda x: Output(x + 1, (Output(x * 2, ()),))), x), tmp_path / "net.pt2")
    pytree._deregister_pytree_node(Output)

    assert_all_close(on_cpu(load_model(tmp_path / "net.pt2"))(x), [x + 1, x * 2], 0)
    assert_all_close(reference_outputs(tmp_path / "net.pt2", None, {"x": x})[1], [x + 1, x * 2], 0)
    assert name not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_pytorchs_other_files_are_named_for_what_they_are(tmp_path):
    layer = torch.nn.Linear(2, 2)
    torch.save(layer.state_dict(), tmp_path / "new.pt")
    torch.save(layer.state_dict(), tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    torch.jit.trace(layer, torch.ones(2)).save(str(tmp_path / "traced.pt"))
    for name, form in (("new.pt", "from torch.save"), ("old.pt", "from torch.save"), ("traced.pt", "TorchScript")):
        with pytest.raises(Refused, match=f"{form}.*torch.export.save"):
            load_model(tmp_path / name)


def test_arithmetic_follows_pytorchs_promotion():
    def function(x):
        whole = (x * 3).long()
        scaled = torch.add(x, x.flip(0), alpha=3), torch.sub(x, 1, alpha=2), x * 1e-3 * 1e5
        return (*scaled, whole * 0.5, whole / 2, whole > 0.5, x.float() + x, x / x.shape[0])

    dynamic = ({0: torch.export.Dim.DYNAMIC},)
    check(function, normal(4, 5, dtype="float16"), 1e-3, dynamic_shapes=dynamic)


def test_gemms_and_convolutions_keep_their_dtype():
    w = torch.from_numpy(normal(4, 2, 3, dtype="float64"))

    def function(x):
        mixed = torch.einsum("bij,bkj->bik", x, x), torch.baddbmm(x[..., :4], x, x.mT, beta=0.5, alpha=2)
        return (
            *mixed,
            functional.conv1d(x, w, groups=2),
            functional.conv_transpose1d(x, w, stride=2, output_padding=1),
        )

    check(function, normal(2, 4, 5, dtype="float64"), 1e-12)


def test_attention_masks():
    allowed = torch.tensor([[True, False, True], [False] * 3, [True] * 3])
    attend = functional.scaled_dot_product_attention

    def function(x):
        masked = attend(x, x, x, allowed), attend(x, x, x, x[..., :3], scale=0.1), attend(x, x, x, is_causal=True)
        return (*masked, attend(x, x[:, :2], x[:, 2:], torch.arange(3).expand(3, 3) >= 0, enable_gqa=True))

    check(function, normal(2, 4, 3, 8))


def test_a_position_table_is_cut_to_a_dynamic_length():
    table, lengths = torch.from_numpy(normal(1, 16, 4)), ({1: torch.export.Dim("length", max=16)},)
    check(lambda x: (x + table[:, : x.shape[1]]).flatten(1) ** 3.0, normal(2, 5, 4), dynamic_shapes=lengths)


def test_a_branch_on_data():
    model = Function(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    run, x = on_cpu(load_model(export(model, normal(3)))), abs(normal(3))
    for value in (x, -x):
        assert_all_close(run(value), expected(model, value))


def test_a_weight_that_would_overflow_is_named():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight.data[0, 0] = 7e4
    with pytest.raises(Refused, match=r"'1\.weight'"):
        load_model(export(model, normal(1, 8)), cast="float16")


class Special(nn.Module):
    def forward(self, x):
        gamma = torch.lgamma(x)
        return torch.digamma(gamma)


def test_every_unsupported_operator_is_named_with_its_node_module_and_line():
    model = nn.Sequential(nn.ReLU(), Special(), nn.Dropout(), Function(lambda x: x.unique().i0()))
    with pytest.raises(Refused) as refusal:
        load_model(export(model, normal(3)))
    first, lgamma, digamma, dropout, unique, bessel = str(refusal.value).splitlines()
    line = Special.forward.__code__.co_firstlineno + 1
    assert first == "cannot import 5 operators:"
    assert f"'aten.lgamma.default' (node 'lgamma') in module '1' at {__file__}:{line}, `gamma = torch" in lgamma
    assert f"'aten.digamma.default' (node 'digamma') in module '1' at {__file__}:{line + 1}" in digamma
    assert "in module '2'" in dropout
    assert "model.eval()" in dropout
    assert "its shape depends on the model's data" in unique
    assert "'aten.i0.default'" in bessel


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (torch.unique, "depends on the model's data"),
        (lambda x: x[: x.argmax().item()], "depends on the model's data"),
        (lambda x: x + torch.randn(4), "random"),
        (lambda x: torch.fft.fft(x).abs(), "not supported"),
        (lambda x: functional.interpolate(x.byte().view(1, 1, 2, 2), 3, mode="bilinear"), "fixed point"),
        (lambda x: x[::2].as_strided((2,), (1,)), "gaps"),
    ],
)
def test_what_would_not_be_right_is_refused_on_import(function, reason):
    with pytest.raises(Refused, match=reason):
        load_model(export(Function(function), normal(4)))


def test_a_converter_that_gives_another_shape_is_caught(monkeypatch):
    from tcsched._compiler.frontend.torch.call import CONVERTERS
    from tcsched._compiler.frontend.torch.converters import layers  # noqa: F401 (fills CONVERTERS)

    monkeypatch.setitem(CONVERTERS, torch.ops.aten.cumsum.default, lambda call, x, axis: relax.op.concat([x, x]))
    for dynamic in (None, ({0: torch.export.Dim.DYNAMIC},)):
        with pytest.raises(Refused, match="where PyTorch has"):
            load_model(export(Function(lambda x: x.cumsum(0)), normal(4), dynamic_shapes=dynamic))


def test_training_mode_is_refused():
    with pytest.raises(Refused, match=r"model\.eval\(\)"):
        load_model(export(nn.BatchNorm1d(3), normal(2, 3)))


def test_what_torch_export_did_not_write_is_refused(tmp_path, capfd):
    with pytest.raises(Refused, match="Export it first"):
        load_model(nn.Linear(2, 2))
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "weights.pt")
    (tmp_path / "cut.pt2").write_bytes((tmp_path / "weights.pt").read_bytes()[:200])
    for name, message in (("weights.pt", r"from torch\.save"), ("cut.pt2", r"not a file from torch\.export\.save")):
        with pytest.raises(Refused, match=message):
            load_model(tmp_path / name)
    assert "Traceback" not in capfd.readouterr().err
