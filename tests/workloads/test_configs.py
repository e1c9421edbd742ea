"""Completing configs, and reading spaces."""

import numpy as np
import pytest

import tcsched
from tcsched._base.errors import Refused
from tcsched._cuda.gpus import GPUS
from tcsched._kernels.configs.complete import complete_config
from tcsched._kernels.configs.space import legal_configs
from tcsched._kernels.configs.space_files import load_spaces
from tcsched._workloads.spec import as_workload

LARGE, A100 = as_workload("dense:m=4096,n=4096,k=4096"), GPUS["a100"]

# A space as the first release wrote them. It must open in every later one.
FORMAT_1 = """\
format = 1
template = "mma"
[space]
block_m = [64, 128]
block_n = 64
block_k = [32]
warps_m = [2]
warps_n = [2]
stages = [3]
split_k = [1]
[space.int8]
block_k = [64]
"""


def test_given_values_are_kept_even_outside_the_space():
    config = complete_config(LARGE, A100, {"block_m": np.int64(256), "stages": 6})
    assert (config["template"], config["block_m"], config["stages"]) == ("mma", 256, 6)
    assert config["warps_m"] * config["warps_n"] >= 8
    assert complete_config(LARGE, A100, config) == config


ONE_OF_EACH_ARCH = {gpu.arch: gpu for gpu in reversed(GPUS.values())}


@pytest.mark.parametrize(
    "gpu",
    [pytest.param(gpu, marks=[pytest.mark.slow] * (gpu is not ONE_OF_EACH_ARCH[gpu.arch])) for gpu in GPUS.values()],
    ids=str,
)
def test_the_default_is_in_the_space(gpu):
    for spec in ("dense:m=1,n=1,k=1", str(LARGE), "conv2d:n=1,h=7,w=7,ci=512,co=512,kernel=3,pad=1,dtype=int8"):
        assert complete_config(as_workload(spec), gpu) in legal_configs(as_workload(spec), gpu)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"template": "mmma"}, "Did you mean 'mma'"),
        ({"blockm": 64}, "Did you mean 'block_m'"),
        ({"block_m": 0}, "whole number"),
        ({"block_m": "64"}, "whole number"),
        ({"stages": True}, "whole number"),
        ({"template": "wgmma"}, "Hopper"),
        ({"block_m": 256, "block_n": 256, "warps_m": 2, "warps_n": 2}, "registers"),
        ({"warps_m": 8, "warps_n": 8}, "2048 threads"),
        ("block_m=64", "a config is a dict"),
    ],
)
def test_a_bad_config_is_refused(config, message):
    with pytest.raises(Refused, match=message):
        complete_config(LARGE, A100, config)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_users_space(tmp_path, encoding):
    (tmp_path / "mine.toml").write_text(FORMAT_1, encoding, newline="\r\n")
    configs = legal_configs(LARGE, A100, load_spaces(tmp_path / "mine.toml"))
    assert [(config["block_m"], config["block_n"], config["block_k"]) for config in configs] == [
        (64, 64, 32),
        (128, 64, 32),
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "format = 2", "Upgrade tcsched"),
        ("stages", "stage", "Did you mean 'stages'"),
        ("[3]", "[]", "whole numbers"),
        ("[3]", "[3", "not valid TOML"),
        ('template = "mma"', "", "names no template"),
        ("format = 1", 'format = "1"', "without quotes"),
    ],
)
def test_a_bad_space_is_refused_with_its_path(tmp_path, old, new, message):
    (tmp_path / "mine.toml").write_text(FORMAT_1.replace(old, new))
    with pytest.raises(Refused, match=rf"mine\.toml: .*{message}"):
        load_spaces(tmp_path / "mine.toml")


def test_a_split_is_refused_where_its_second_launch_could_not_count_the_outputs():
    with pytest.raises(tcsched.TcschedError, match="2,147,581,953"):
        tcsched.build("dense:m=65537,n=32769,k=64", "a100", {"template": "mma", "split_k": 2})
