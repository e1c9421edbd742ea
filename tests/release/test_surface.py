"""Whatever the releases' manuals list is still there: names, parameters, values, flags, JSON keys and C functions."""

import pytest

from tests.release.command_surface import json_keys
from tests.release.python_surface import parameters
from tests.release.surface import PARTS, breaks, breaks_of, is_promised


@pytest.mark.parametrize("part", PARTS)
def test_the_released_surface_holds(tmp_path, monkeypatch, part):
    monkeypatch.chdir(tmp_path)
    assert breaks_of(part, PARTS[part]()) == []


@pytest.mark.parametrize(
    ("today", "is_break"),
    [
        (lambda spec, gpu="a100", *, log=None, new=0: None, False),
        (lambda spec=None, gpu="a100", log=None: None, False),
        (lambda spec, gpu="a100", *, log=None, new: None, True),
        (lambda spec, new=0, gpu="a100", *, log=None: None, True),
        (lambda spec, /, gpu="a100", *, log=None: None, True),
        (lambda spec, *, gpu="a100", log=None: None, True),
        (lambda spec, gpu="h100", *, log=None: None, True),
        (lambda spec, gpu="a100", *, logs=None: None, True),
    ],
)
def test_a_signature_may_only_widen(today, is_break):
    released = parameters("f", lambda spec, gpu="a100", *, log=None: None)
    assert bool(breaks(released, parameters("f", today))) == is_break


@pytest.mark.parametrize(
    ("op", "is_break"),
    [
        ({"origin": "given", "seconds": 2.5, "new": None}, False),
        ({"origin": "given", "time": 1}, True),
        ({"origin": "given", "seconds": "1"}, True),
        ({"origin": "explicit", "seconds": 1}, True),
    ],
)
def test_a_report_may_only_gain_keys(op, is_break):
    released = json_keys("c", {"ops": [{"origin": "given", "seconds": 1}]})
    assert bool(breaks(released, json_keys("c", {"ops": [op]}))) == is_break


def test_only_what_a_manual_names_is_promised():
    assert is_promised("explain: has .ops[].implementation")
    assert is_promised("build: gpu defaults to 'a100'")
    assert not is_promised("explain: has .ops[].limited_by")
    assert not is_promised("explain: .ops[].passed_over[].name is of type string")
