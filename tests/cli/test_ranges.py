"""Ranges of shapes, such as 1..4096x14336."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autoselect import configure, explain, ops, warm
from autoselect.tools.warming.shapes import parse_shapes

ranges = st.lists(st.integers(1, 40), min_size=2, max_size=2).map(sorted)


def buckets(shape):
    return tuple(math.ceil(math.log2(count)) for count in (math.prod(shape), shape[-1]))


@given(st.lists(ranges, min_size=1, max_size=3))
def test_each_bucket_that_a_range_reaches_is_given_once(bounds):
    shapes = parse_shapes("x".join(f"{least}..{most}" for least, most in bounds))
    every = set(itertools.product(*(range(least, most + 1) for least, most in bounds)))
    assert set(shapes) <= every
    assert sorted(map(buckets, shapes)) == sorted(set(map(buckets, every)))


@pytest.mark.parametrize(
    "spelled", ["1 .. 8 x 100", "[1..8, 100]", "1\u20268\u00d7100", (range(1, 9), 100)]
)
def test_range_may_be_spelled_in_several_ways(spelled):
    assert parse_shapes(spelled) == [(1, 100), (2, 100), (5, 100), (8, 100)]


@pytest.mark.parametrize(
    ("spelled", "cause"),
    [
        ("8..1x4", "runs backwards"),
        ("0..8", "sizes start at 1"),
        ("1..x4", "not whole numbers"),
        ("1..99999x99999", r"limit of 2\^32"),
        ("x".join(["1..2"] * 5), "limit of 4 ranges"),
    ],
)
def test_bad_range_is_refused_with_its_cause(spelled, cause):
    with pytest.raises(ValueError, match=cause):
        parse_shapes(spelled)


def test_warmed_range_leaves_no_miss(kernels_win):
    assert len(warm("relu", "fp32", ["1..9x100"], device="cpu", progress=False)) == 4
    with configure(mode="frozen"), explain() as seen:
        for rows in range(1, 10):
            ops.relu(torch.ones(rows, 100))
    assert seen.skipped == [] and sum(region.calls for region in seen.regions) == 9
    with configure(shape_key="exact"), pytest.raises(ValueError, match="needs shape_key=bucket"):
        warm("relu", "fp32", ["1..9x100"])


def test_wide_ranges_cost_about_as_much_as_the_buckets_that_they_reach(monkeypatch):
    tried, prod = [], math.prod
    monkeypatch.setattr(math, "prod", lambda shape: tried.append(shape) or prod(shape))
    assert len(parse_shapes("x".join(["1..256"] * 4))) == 9 * 25
    assert 9 * 25 < len(tried) < 9 * 25 * 10


@pytest.mark.parametrize(
    ("shapes", "limit"), [(itertools.count(1), "10,000"), ([itertools.count(1)], "16 dimensions")]
)
def test_endless_shapes_are_refused_at_the_limit(shapes, limit):
    with pytest.raises(ValueError, match=limit):
        warm("relu", "fp32", shapes, device="cpu")
