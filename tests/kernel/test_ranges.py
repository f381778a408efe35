import math
import operator

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from autoselect.kernel import ranges
from autoselect.kernel.ranges import Range


@st.composite
def members(draw):
    """An integer, and a range that holds it."""
    value, slack = draw(st.integers(-40, 40)), st.sampled_from([0, 0, 1, 7, 50, math.inf])
    return value, Range(value - draw(slack), value + draw(slack))


@pytest.mark.parametrize(
    ("of_ranges", "of_integers"),
    [
        *((f, f) for f in (operator.add, operator.sub, operator.mul, operator.and_)),
        *((f, f) for f in (operator.floordiv, operator.mod, operator.lshift, operator.rshift)),
        (operator.floordiv, lambda a, b: math.trunc(a / b)),
        (operator.mod, math.fmod),
        (ranges.bitwise_or, operator.or_),
        (ranges.bitwise_or, operator.xor),
        (ranges.smaller, min),
        (ranges.larger, max),
        (Range.is_below, operator.lt),
        (Range.equals, operator.eq),
    ],
)
@given(first=members(), second=members())
def test_range_of_a_result_holds_the_result(of_ranges, of_integers, first, second):
    try:
        result = of_integers(first[0], second[0])
    except (ZeroDivisionError, ValueError):
        assume(False)
    found = of_ranges(first[1], second[1])
    assert found.low <= result <= found.high
