"""Values where they enter."""

from collections import OrderedDict

import pytest

from phaseline.bridge.limits import Limits
from phaseline.bridge.values import NotJson, checked


def cycle(width):
    value = {"text": "x" * 2_000_000}
    value["self"] = [value] * width
    return value


def doubled(times):
    value = []
    for _ in range(times):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cycle(1), "max_json_depth"),
        (lambda: (cycle(1000),), "max_json_depth"),
        (lambda: cycle(2), "max_json_depth"),
        (lambda: cycle(1000), "max_json_depth"),
        (lambda: doubled(40), "max_value_bytes"),
        (lambda: {"a": [1.5, float("nan")]}, r"it.a\[1\] is nan"),
        (lambda: [{"a": {1, 2}}], r"it\[0\].a has the type set"),
    ],
)
def test_what_has_no_end_or_no_json_form_is_refused(make, message):
    with pytest.raises(NotJson, match=message):
        checked(make(), "it", Limits(max_value_bytes=100_000))


def test_a_value_that_repeats_a_list_may_fill_the_limit():
    value = [[0] * 100] * 100
    assert checked(value, "it", Limits(max_value_bytes=20_201)) == value


def test_the_depth_limit_is_exact_and_order_is_kept():
    limits = Limits(max_json_depth=3)
    assert checked([[[1.5]]], "it", limits) == [[[1.5]]]
    with pytest.raises(NotJson, match="max_json_depth = 3"):
        checked([[[[]]]], "it", limits)
    (ordered := OrderedDict(a=1, b=2)).move_to_end("a")
    assert list(checked(ordered, "it", limits)) == ["b", "a"]
