"""Generated code changes only together with its template's version, which tells old measurements from new ones.

After raising a version: `pytest tests/kernels/test_golden.py --update-golden`. To pin another pair, add its `spec`,
`gpu` and whole `config` to golden.json first.
"""

import pytest

import tcsched
from tcsched._cuda.nvrtc import compiler_version
from tcsched._kernels.templates.registry import TEMPLATES
from tests.kernels import golden

CASES = golden.load()


def built(case):
    kernel = tcsched.build(case["spec"], case["gpu"], case["config"])
    return {
        "template_version": TEMPLATES[case["config"]["template"]].version,
        "nvrtc": compiler_version(),
        "machine_code": golden.machine_code_hash(kernel.cubin),
        "source": golden.source_hash(kernel.source),
    }


def changed(recorded, now):
    key = "machine_code" if recorded["nvrtc"] == now["nvrtc"] else "source"
    return recorded[key] != now[key]


@pytest.mark.parametrize("index", range(len(CASES)), ids=[f"{c['config']['template']}-{c['spec']}" for c in CASES])
def test_code_is_as_recorded(index, request):
    case = CASES[index]
    now, template = built(case), case["config"]["template"]
    if "machine_code" in case and changed(case, now):
        assert now["template_version"] > case["template_version"], (
            f"the code of {template} has changed. If that is meant, raise its version, and pass --update-golden."
        )
    if request.config.getoption("--update-golden"):
        assert not hasattr(request.config, "workerinput"), "--update-golden writes one file, so run it without -n."
        case.update(now)
        golden.save(CASES)
    assert case.get("template_version") == now["template_version"], f"{template} has a new version: --update-golden."


def test_every_template_is_pinned():
    assert {case["config"]["template"] for case in CASES} == set(TEMPLATES)


@pytest.mark.parametrize("nvrtc", [compiler_version(), "another"])
def test_a_change_of_code_shows(nvrtc):
    case = CASES[0]
    assert changed({**built(case), "nvrtc": nvrtc}, built({**case, "spec": case["spec"] + ",out=float32"}))
