import subprocess
import sys

import graphs
import hypothesis.strategies as st
import numpy as np
import pytest
from hypothesis import given

import squnitary as sq
from squnitary.regions import Leaf, RegionGraph, Split, from_nested, from_partitions
from squnitary.regions.scopes import Scopes, describe, overlap

TWO_WAYS = {"root": [["left", 2], [0, "right"]], "left": [[0, 1]], "right": [[1, 2]]}


def test_the_three_ways_to_write_a_tree_agree_and_hash_alike():
    written = [
        RegionGraph([Leaf(0), Leaf(1), Split((0, 1)), Leaf(2), Split((2, 3))]),
        from_nested([np.array([0, 1]), (2,)]),
        from_partitions({"root": [["pair", 2]], "pair": [[0, 1]]}),
        sq.regions.chain(3),
    ]
    assert len(set(written)) == 1
    assert written[0] != from_nested((0, (1, 2)))


def test_a_graph_prints_its_names_partitions_and_scopes():
    lines = [" ".join(line.split()) for line in str(from_partitions(TWO_WAYS)).splitlines()]
    assert lines[0] == "RegionGraph(3 variables, 6 regions, 4 partitions)"
    assert lines[-1] == "root = left × {2} | {0} × right variables 0-2"
    assert len(str(sq.regions.quad_tree(28, 28)).splitlines()) < 70


@pytest.mark.parametrize(
    ("make", "given", "message"),
    [
        (from_nested, (0, (1, 0)), "overlaps.*variable 0"),
        (from_nested, (0, 2), "No region holds variable 1"),
        (from_nested, (0, ()), "fewer than two parts"),
        (from_nested, (0, 1.0), "not 1.0"),
        (from_nested, (0, True), "not True"),
        (from_nested, (0, -1), "not -1"),
        (from_nested, (0, set()), "no variables"),
        (from_nested, "01", "not '01'"),
        (from_partitions, {}, "at least one region"),
        (from_partitions, {"a": [0, 1]}, "list of partitions"),
        (from_partitions, {"a": [["b", 0]]}, "unknown region 'b'"),
        (from_partitions, {"a": [["b", 0]], "b": [["a", 1]]}, "cycle: a → b → a"),
        (from_partitions, {"a": [[0, {1, 2}], [0, 1]]}, "region a leaves a gap.*variable 2"),
        (from_partitions, {"b": [[0, 1]], "a": [["b", 2]]}, "a is not below b"),
        (RegionGraph, [], "at least one region"),
        (RegionGraph, [Leaf(0, 0)], "twice"),
        (RegionGraph, [Leaf(0), Split((0, 1))], "earlier region"),
        (RegionGraph, [Leaf(1), Leaf(0)], "Region 0 is not below the root"),
    ],
)
def test_a_malformed_graph_is_refused_with_its_cause(make, given, message):
    with pytest.raises(ValueError, match=message):
        make(given)


def test_a_list_inside_itself_is_refused():
    loop = [0]
    loop.append(loop)
    with pytest.raises(ValueError, match="appears twice"):
        from_nested(loop)


@given(st.lists(st.sets(st.integers(0, 70), min_size=1), min_size=3, max_size=3))
def test_spans_behave_as_sets(sets):
    scopes = Scopes([(), (), (), (0, 1, 2)], [*map(list, sets), ()])
    (a, b, c) = scopes.spans[:3]
    (x, y, z) = sets
    for span, expected in [
        (b.union(c), y | z),
        (b.intersection(c), y & z),
        (c.difference(a), z - x),
        (overlap([a, b, c]), x & y | x & z | y & z),
    ]:
        assert scopes.members(span) == tuple(sorted(expected))
        assert span == scopes.span(expected) and span.size == len(expected)
        assert {v for v, p in scopes.position.items() if span.has(p)} == expected


@given(graphs.non_structured(8))
def test_scopes_are_the_unions_of_their_parts(graph):
    sets = []
    for region, parts in zip(graph.regions, graph.parts, strict=True):
        sets.append(set(region.variables).union(*(sets[i] for i in parts)))
    assert [set(graph.scope(i)) for i in range(len(sets))] == sets


def test_variables_are_described_in_runs():
    assert describe([3]) == "variable 3"
    assert describe([0, 1, 2, 7]) == "variables 0-2, 7"
    assert describe(range(0, 20, 2)) == "variables 0, 2, 4, 6, … 10 in all"


def test_the_frontend_runs_without_jax():
    program = (
        "import sys, squnitary as sq, squnitary.draw, squnitary.units\n"
        "c = sq.circuit.build(sq.regions.multi_split(4, 4), sq.Categorical(4), width=2)\n"
        "assert sq.check(c).unitary and c._repr_svg_() and 'jax' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
