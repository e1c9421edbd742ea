"""Which config a schedule gets, and tuning for it."""

import pytest
import tvm_ffi
from tvm import te

import tcsched
from tcsched import topi
from tcsched._base.errors import TcschedWarning
from tcsched._cuda.gpus import GPUS
from tcsched._kernels.configs.rank import rank
from tcsched._search.log.read import read_log
from tcsched._tools.cli.main import main
from tcsched._workloads.spec import as_workload

SPEC = "dense:m=48,n=64,k=96"


def scheduled(gpu="a100", config=None, **options):
    out = topi.dense(te.placeholder((48, 96), "float16"), te.placeholder((64, 96), "float16"))
    return topi.schedule_dense(out, gpu, config, **options)


def same(first, second):
    return tvm_ffi.structural_equal(first, second, map_free_vars=True)


def test_with_no_config_it_takes_the_best_estimate():
    configs = [config for config in tcsched.space(SPEC, "a100") if config["template"] == "wmma"]
    seconds = rank(as_workload(SPEC), GPUS["a100"], configs)
    assert same(scheduled(), scheduled(config=configs[seconds.argmin()]))
    assert not same(scheduled(), scheduled(config=configs[seconds.argmax()]))


def test_it_applies_a_log_that_also_holds_other_templates(tmp_path):
    log, space = tmp_path / "log.jsonl", tmp_path / "space.toml"
    space.write_text('template = "wmma"\n[space]\nblock_m = [64]\nblock_n = [64]\n')
    assert tcsched.tune(SPEC, "a100", log, trials=1)["workloads"][0]["config"]["template"] == "mma"
    with pytest.warns(TcschedWarning, match=f"tcsched tune {SPEC} --gpu a100 --template wmma --log"):
        assert same(scheduled(log=log), scheduled())
    tuned = tcsched.tune(SPEC, "a100", log, trials=1, space=space, template="wmma")["workloads"][0]["config"]
    assert same(scheduled(log=log), scheduled(config=tuned))
    assert not same(scheduled(log=log), scheduled())
    with pytest.raises(tcsched.TcschedError, match="missing"):
        scheduled(log=tmp_path / "missing.jsonl")


@pytest.mark.slow
def test_a_template_leaves_out_what_it_cannot_serve(tmp_path, capsys):
    log, attention = tmp_path / "log.jsonl", "attention:b=1,heads=1,seq_q=8,seq_kv=8,head_dim=8"
    with pytest.warns(TcschedWarning, match="wmma cannot serve, such as attention"):
        tcsched.tune([attention, SPEC], "a100", log, trials=1, template="wmma")
    assert [(record.workload, record.config["template"]) for record in read_log(log).records] == [(SPEC, "wmma")]
    for template, message in (("wgmma", "cannot serve dense"), ("wmmma", "Did you mean")):
        assert main(["tune", SPEC, "--gpu", "a100", "--log", str(log), "--template", template]) == 2
        assert message in capsys.readouterr().err
