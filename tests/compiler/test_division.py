import graphs
import hypothesis
import hypothesis.strategies as st
import pytest

import squnitary as sq
from squnitary._compiler.emit.vectors import Vectors
from squnitary._compiler.lower import division
from squnitary._compiler.lower.folds import fold
from squnitary._compiler.lower.slots import IDLE
from squnitary._compiler.lower.targets import CPU


def folded(graph, states=256, width=16, **options):
    return fold(sq.circuit.build(graph, sq.Categorical(states), width=width, **options))


def divide(tree, rows, cores):
    return division.divide_among_cores(tree, Vectors(), rows, CPU, cores)


def steps(sweep):
    return [[n for n in step if n != IDLE] for stage in sweep.stages for step in stage.steps]


def nodes(sweep):
    return [node for step in steps(sweep) for node in step]


@hypothesis.given(st.integers(20, 60), graphs.seeds, st.integers(2, 7))
def test_forests_share_nothing_and_meet_the_top_at_the_border(variables, seed, cores):
    tree = folded(graphs.random_graph(variables, seed, binary=True))
    divided = divide(tree, 1024, cores)
    hypothesis.assume(divided)
    sweeps = [*divided.forests, divided.top]
    assert 2 <= len(divided.forests) <= cores
    assert sorted(node for sweep in sweeps for node in nodes(sweep)) == list(tree.computed)
    assert len({tuple(len(stage.steps[0]) for stage in sweep.stages) for sweep in sweeps}) == 1

    def place(node):
        return tree.widths[node], divided.top.slots.of_node[node]

    def run(sweep, slots):
        for step in steps(sweep):
            for operand in (operand for node in step for operand in tree.nodes[node].operands):
                assert slots[place(operand)] == operand
            for node in step:
                assert place(node) not in slots
                assert 0 < place(node)[1] < sweep.slots.counts[tree.widths[node]]
                slots[place(node)] = node
        return slots

    tables = [run(forest, {}) for forest in divided.forests]
    border = {
        (width, slot): tables[owner][width, slot]
        for width, owners in divided.border.items()
        for slot, owner in enumerate(owners)
        if (width, slot) in tables[owner]
    }
    for own in tables:
        assert run(divided.top, own | border)[place(tree.root)] == tree.root
    for owner, sweep in [*enumerate(divided.forests), *enumerate([divided.top] * len(tables))]:
        for node in nodes(sweep):
            number, index = sweep.folded.places[node]
            assert (number, divided.members[owner][number][index]) == tree.places[node]


@pytest.mark.parametrize("cores", [2, 3, 8, 12])
def test_the_image_model_keeps_every_core_busy(cores):
    divided = divide(folded(sq.regions.quad_tree(28, 28)), 256, cores)
    longest = len(nodes(divided.top)) + max(len(nodes(forest)) for forest in divided.forests)
    assert len(divided.forests) == cores
    assert longest < 1.4 * (2 * 784 - 1) / cores


def test_what_would_not_gain_or_not_fit_stays_whole():
    image = folded(sq.regions.quad_tree(28, 28))
    assert divide(image, 256, 1) is None
    assert divide(image, 8192, 2) is None
    assert divide(folded(sq.regions.chain(300)), 256, 64) is None
    assert divide(folded(sq.regions.balanced_tree(8), 4, 4), 256, 2) is None
    assert divide(folded(sq.regions.multi_split(4, 4), width=8), 4096, 2) is None
