"""ONNX's own node tests: none is wrong, none fails after import, and only those listed here are refused."""

import pytest

import tcsched
from tests.compiler.conformance.onnx_cases import REFUSED, RIGHT, all_cases, cases_with_all_inputs, node_tests, outcomes
from tests.compiler.frontend.support import assert_all_close

pytestmark = pytest.mark.conformance

PARTS = 4  # so that several processes can share the work
# As docs/importing.md gives them, for onnx 1.24. A later release has more cases.
LEAST_RIGHT, LEAST_RIGHT_WITH_ALL_INPUTS = 1181, 675
REFUSED_OPERATORS = {"DeformConv", "DequantizePacked", "Det", "ImageDecoder", "MelWeightMatrix", "TfIdfVectorizer"}
REFUSED_CASES = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "test_roialign_mode_max",
}


def is_to_be_refused(case):
    return case.name in REFUSED_CASES or any(node.op_type in REFUSED_OPERATORS for node in case.model.graph.node)


def test_the_count_of_cases():
    assert sum(not is_to_be_refused(case) for case in all_cases()) >= LEAST_RIGHT
    assert sum(not is_to_be_refused(case) for case in cases_with_all_inputs()) >= LEAST_RIGHT_WITH_ALL_INPUTS


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("cases", [all_cases, cases_with_all_inputs])
def test_node_cases(cases, part):
    unexpected = [
        f"{outcome}: {case.name}: {why}"
        for case, outcome, why in outcomes(cases()[part::PARTS])
        if outcome != (REFUSED if is_to_be_refused(case) else RIGHT)
    ]
    assert unexpected == []


@pytest.mark.parametrize("name", ["test_if", "test_if_seq", "test_if_opt"])
def test_the_cases_of_if(tmp_path, name):
    """The last two give a sequence, so they are not among the others."""
    (test,) = (each for each in node_tests() if each.name == name)
    ((condition,), (wanted,)) = test.data_sets[0]
    found = tcsched.compile(test.model, "a100", tmp_path / "model.so")({"cond": condition}, device="emulator")
    assert_all_close(list(found.values()), wanted if isinstance(wanted, list) else [wanted], 0)
