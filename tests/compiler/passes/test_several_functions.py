"""Modules that only `tvm.compile` builds: several functions, packed parameters, caches and integers."""

import json

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax.frontend import nn

import tcsched
from tcsched._compiler.partition.dynamic import AxisRanges
from tcsched._compiler.passes import prepare
from tcsched._tools.cli.main import cli
from tcsched.emulator._driver import call_on_mock_driver

TARGET = tvm.target.Target({"kind": "cuda", "arch": "sm_80"})
PROFILES = [{"rows": (8, 32)}]


class Projections(nn.Module):
    def __init__(self):
        self.a, self.b = nn.Linear(32, 16), nn.Linear(32, 16)

    def many(self, rows: nn.Tensor):
        return nn.op.maximum(self.a(rows), self.b(rows))

    def one(self, row: nn.Tensor):
        return self.many(row)


def export(mode="packed"):
    model, modes = Projections(), {"$": {"param_mode": mode, "effect_mode": "none"}}
    model.to("float16")
    many, one = nn.spec.Tensor(["n", 32], "float16"), nn.spec.Tensor([1, 32], "float16")
    return model.export_tvm({"many": {"rows": many, **modes}, "one": {"row": one, **modes}})[0]


def run_both(path, is_lifted, weights, x):
    device = tvm.cuda()
    vm = relax.VirtualMachine(tvm.runtime.load_module(path), device)
    params = [tvm.runtime.tensor(each, device) for each in weights]
    params = vm["transform_params"](params) if is_lifted else params
    return [vm[name](tvm.runtime.tensor(rows, device), params).numpy() for name, rows in (("many", x), ("one", x[:1]))]


@pytest.mark.parametrize(("mode", "apart", "gemms"), [("packed", False, 2), ("packed", True, 1), ("plain", True, 1)])
@pytest.mark.slow
def test_a_tuned_module_uses_its_log_and_is_right(mode, apart, gemms, tmp_path):
    mod, log, options = export(mode), tmp_path / "log.jsonl", {"profiles": PROFILES, "weights_apart": apart}
    tcsched.tune(mod, "a100", log, trials=1, **options)
    pipeline = tcsched.pipeline(log, "a100", **options)
    tvm.compile(mod, TARGET, relax_pipeline=pipeline).export_library(path := str(tmp_path / "model.so"))
    report = pipeline.report
    assert (report["tensor_core_share"], report["log"]["misses"]) == (1, 0)
    assert [each["launches"] - each["fallback_launches"] for each in report["functions"].values()] == [gemms] * 2

    shapes, generator = [(16, 32), (16,), (16, 32), (16,), (5, 32)], np.random.default_rng(0)
    wa, ba, wb, bb, x = (generator.integers(-3, 4, shape).astype("float16") for shape in shapes)
    many, one = call_on_mock_driver("a100", run_both, path, apart, [wa, ba, wb, bb], x)
    np.testing.assert_array_equal(many, np.maximum(x @ wa.T + ba, x @ wb.T + bb))
    np.testing.assert_array_equal(one, many[:1])


@pytest.mark.slow
def test_explain_takes_a_module_and_its_file(tmp_path, capsys):
    (path := tmp_path / "module.json").write_text(tvm.ir.save_json(export()))
    report = tcsched.explain(export(), "a100", profiles=PROFILES, weights_apart=True)
    assert sorted(op["workload"].split(",epilogue")[0] for op in report["ops"]) == [
        "dense:m=1,n=32,k=32",
        "dense:m=8,n=32,k=32",
    ]
    arguments = ["explain", str(path), "--gpu", "a100", "--profile", "rows=8x32", "--weights-apart", "--json"]
    cli.main(arguments, standalone_mode=False)
    assert json.loads(capsys.readouterr().out) == report


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"profiles": [{"rwos": (8, 32)}]}, "rwos"),
        ({"profiles": [{"rows": (8, 33)}]}, "in the profile"),
        ({"cast": "float16"}, "do not apply to a module of several functions"),
    ],
)
def test_an_option_that_does_not_fit_is_refused(options, message):
    with pytest.raises(tcsched.TcschedError, match=message):
        tcsched.explain(export(), "a100", **options)


def test_one_functions_bound_does_not_hold_for_anothers_axis_of_that_name():
    function, key = export()["many"], "tir_var_upper_bound"
    bounded = {name: function.with_attr(key, {"n": high}) for name, high in (("a", 4), ("b", 9))}
    assert AxisRanges.of(tvm.IRModule(bounded)).highest == {"n": 9}
    assert AxisRanges.of(tvm.IRModule({**bounded, "c": function})).highest == {}


def test_equal_caches_stay_apart():
    model = Projections()
    model.keys, model.values = nn.KVCache(4, [8]), nn.KVCache(4, [8])
    mod, _ = model.export_tvm({"one": {"row": nn.spec.Tensor([1, 32], "float32")}})
    assert prepare(mod)["_initialize_effect"].script().count("attention_kv_cache_create") == 2
