"""The shapes that a user gives, against those that a model declares."""

import shlex

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tcsched._base.errors import Refused
from tcsched._compiler.frontend.shapes import Dynamic, resolve_shapes

TOKENS = (Dynamic("batch"), Dynamic("length"))
DECLARED = {"input_ids": TOKENS, "mask": TOKENS}


def resolve(shapes, declared=DECLARED):
    return resolve_shapes(declared, shapes, keep_dynamic=False)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ("1x128", (1, 128)),
        ("1×128", (1, 128)),
        ("(1, 128)", (1, 128)),
        (np.array([2, 3]), (2, 3)),
        ("?xseq", (Dynamic("batch"), Dynamic("seq"))),
        ("1,max_len", (1, Dynamic("max_len"))),
        ("1..8xseq:16..512", (Dynamic("batch", 1, 8), Dynamic("seq", 16, 512))),
        ((None, range(4, 9)), (Dynamic("batch"), Dynamic("length", 4, 8))),
    ],
)
def test_one_inputs_shape_serves_those_that_share_its_axes(shape, expected):
    assert resolve({"input_ids": shape}) == {"input_ids": expected, "mask": expected}


def test_options_are_read_as_typed():
    assert resolve(("a=b=2x3",), {"a=b": None}) == {"a=b": (2, 3)}


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        (None, r"'input_ids' has open axes \[batch, length\], like 'mask'.*--shape input_ids=1x128"),
        ({"input_id": "1x8"}, "Did you mean 'input_ids'"),
        ({"mask": "1x8x2"}, "has 2 axes.*has 3"),
        ({"mask": "1xmax_len"}, "commas"),
        ({"mask": "1x8", "input_ids": "1x9"}, "share the axis 'length'.*8 and 9"),
        ({"mask": "1x1..8", "input_ids": "1x1..9"}, "two ranges"),
        ({"mask": "0x8"}, "from 1 to"),
        ({"mask": (-1, 8)}, "from 1 to"),
        ({"mask": "1x9..2"}, "low end first"),
        ({"mask": (1, 2.5)}, "cannot read the axis 2.5"),
        ({"mask": "1x"}, "cannot read the axis ''"),
        ({"mask": 8}, "sequence of axes"),
        (["1x8"], "looks like input_ids=1x128"),
        (["mask=1x8", "mask=1x9"], "two shapes"),
        ((1, 8), "maps each input's name"),
    ],
)
def test_a_wrong_shape_is_refused_with_the_way_out(shapes, words):
    with pytest.raises(Refused, match=words):
        resolve(shapes)


def test_what_the_model_fixes_cannot_change():
    with pytest.raises(Refused, match=r"fixes axis 0 of 'x' at 1 \(1x3\), so it cannot be 8"):
        resolve({"x": "8x3"}, {"x": (1, 3)})
    with pytest.raises(Refused, match="takes 1 to 4 for axis 0 of 'x', not 5"):
        resolve({"x": "5"}, {"x": (Dynamic("n", None, 4),)})
    with pytest.raises(Refused, match="declares no shape"):
        resolve(None, {"x": None})


@given(st.text("x×,.:?-019 ab²", max_size=12))
def test_any_text_is_read_or_refused(text):
    try:
        shape = resolve({"mask": text})["mask"]
    except Refused as refusal:
        assert "mask" in str(refusal)
    else:
        assert len(shape) == 2 and all(isinstance(axis, Dynamic) or axis > 0 for axis in shape)


def test_all_missing_shapes_are_named_at_once_and_the_example_is_enough():
    batch, past = Dynamic("batch"), Dynamic("past", 2, 40)
    declared = {"ids": (batch, Dynamic()), "a b": None, **{f"key{n}": (batch, 3, past) for n in range(9)}}
    with pytest.raises(Refused, match=r"'ids' has open.*'a b' declares no.*'key0' has.*'key6' and 2 more") as refusal:
        resolve(None, declared)
    options = shlex.split(str(refusal.value).partition("as in ")[2].partition(". ")[0])[1::2]
    assert options == ["ids=1x128", "a b=1x128", "key0=1x3x40"]
    assert resolve(options, declared)["key8"] == (1, 3, 40)
