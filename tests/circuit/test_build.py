import tracemalloc

import graphs
import numpy as np
import oracle
import pytest
from hypothesis import given

import squnitary as sq
from squnitary import regions
from squnitary.circuit import Input, Kronecker, Sum, build
from squnitary.circuit.properties import witnesses

BITS = sq.Categorical(2)


def widths(circuit, kind):
    return [layer.width for layer in circuit.layers if isinstance(layer, kind)]


@given(graphs.circuits(), graphs.seeds)
def test_a_built_circuit_with_semi_unitary_weights_is_normalised(circuit, seed):
    assert sq.check(circuit).unitary
    psi = oracle.dense(circuit, oracle.random_weights(circuit, seed))
    assert np.sum(np.abs(psi) ** 2) == pytest.approx(1, abs=1e-10)


@pytest.mark.parametrize("product", ["kronecker", "hadamard"])
@pytest.mark.parametrize(
    "graph", [regions.quad_graph(2, 3), regions.poon_domingos(2, 3), regions.multi_split(3, 2, 3)]
)
def test_sharing_all_but_the_witnesses_keeps_z_at_one(graph, product):
    circuit = build(graph, sq.Categorical(5), width=3, product=product, witnesses="one")
    psi = oracle.dense(circuit, oracle.random_weights(circuit, 0))
    assert np.sum(np.abs(psi) ** 2) == pytest.approx(1, abs=1e-10)
    assert sq.check(circuit).u2 and not sq.check(circuit).u4


@given(graphs.non_structured(7))
def test_unsharing_everything_gives_u4_and_two_input_products(graph):
    circuit = build(graph, graphs.roomy_bases(graph, 0), width=3)
    assert sq.check(circuit).u4
    assert all(len(x.inputs) == 2 for x in circuit.layers if isinstance(x, Kronecker))
    assert all(variables == circuit.scope(i) for i, variables in witnesses(circuit).items())


def test_widths_grow_from_binary_inputs_to_their_cap():
    circuit = build(regions.chain(6), BITS, width=12)
    assert widths(circuit, Input) == [2] * 6 and widths(circuit, Sum) == [4, 8, 12, 12, 1]


def test_caps_follow_height_and_the_last_repeats():
    circuit = build(regions.chain(6), sq.Categorical(9), width=[3, 5, 7])
    assert widths(circuit, Input) == [3] * 6 and widths(circuit, Sum) == [3, 5, 7, 7, 1]
    assert widths(build(regions.chain(2), sq.Categorical(9), width=3, input_width=8), Input) == [
        8,
        8,
    ]


def test_hadamard_inputs_narrow_to_the_smaller():
    bases = [sq.Categorical(size) for size in (9, 9, 3, 9)]
    circuit = build(regions.chain(4), bases, width=8, product="hadamard")
    assert widths(circuit, Input) == [8, 8, 3, 3] and widths(circuit, Sum) == [3, 3, 1]


@pytest.mark.parametrize("product", ["kronecker", "hadamard"])
def test_free_weights_lift_the_caps(product):
    circuit = build(regions.chain(3), BITS, width=9, product=product, unitary=False)
    assert widths(circuit, Input) == [9] * 3 and widths(circuit, Sum) == [9, 1]


def test_one_variable_is_one_input_layer():
    assert build(regions.chain(1), BITS, width=4).layers == (Input(0, 1),)


def test_wide_partitions_and_leaves_become_balanced_trees():
    balanced = build(regions.balanced_tree(5), BITS, width=4)
    for tree in range(5), set(range(5)), ({0, 1, 2}, [3, 4]):
        assert build(regions.from_nested(tree), BITS, width=4) == balanced


def test_a_variables_input_layers_divide_its_basis():
    circuit = build(regions.multi_split(4, 4, levels=2), sq.Categorical(14), width=8)
    assert widths(circuit, Input) == [3] * 64


def test_under_u2_only_the_witness_has_a_second_input_layer():
    circuit = build(regions.multi_split(28, 28), BITS, width=4, witnesses="one")
    doubled = tuple(v for v, layers in enumerate(circuit.input_layers) if len(layers) > 1)
    assert witnesses(circuit) == {circuit.root: doubled} and doubled == (13 * 28 + 13,)
    assert len(circuit.layers) < 1.02 * len(build(regions.quad_tree(28, 28), BITS, width=4).layers)


def test_unsharing_past_the_basis_is_refused_with_the_count():
    with pytest.raises(ValueError, match="U4 needs 16 input layers over variable 0.*allows 8"):
        build(regions.quad_graph(16, 16), sq.Categorical(8), width=2)
    with pytest.raises(ValueError, match=r"U4 needs [\d,]{10} input layers"):
        build(regions.poon_domingos(8, 8), sq.Categorical(256), width=2)
    with pytest.raises(ValueError, match=r"U2 needs \d+ input layers over variable \d.*allows 2"):
        build(regions.poon_domingos(2, 3), BITS, width=2, witnesses="one")


COLLAPSING = {
    "bits": (regions.multi_split(8, 8), BITS, {}),
    "three states": (regions.multi_split(4, 4), sq.Categorical(3), {}),
    "two levels": (regions.multi_split(8, 8, levels=2), sq.Legendre(7), {}),
    "quad graph": (regions.quad_graph(8, 8), sq.Cosine(256, 8), {}),
    "Hadamard": (regions.multi_split(8, 8), BITS, {"product": "hadamard"}),
    "a witness": (regions.multi_split(8, 8), BITS, {"product": "hadamard", "witnesses": "one"}),
    "a constant": (regions.chain(20), [sq.Categorical(1)] + [BITS] * 19, {"product": "hadamard"}),
}


@pytest.mark.parametrize("case", COLLAPSING)
def test_widths_that_collapse_to_one_are_refused_and_the_remedies_work(case):
    graph, bases, options = COLLAPSING[case]
    with pytest.raises(ValueError, match="below layers of width 1.*witnesses=.one."):
        build(graph, bases, width=8, **options)
    assert 8 in widths(build(graph, bases, width=8, witnesses="one"), Sum)
    assert set(widths(build(graph, bases, width=8, input_width=1, **options), Input)) == {1}


def test_widths_of_one_that_were_asked_for_or_are_few_are_built():
    graph = regions.multi_split(4, 4)
    assert set(build(graph, BITS, width=1).widths) == {1}
    assert 4 in widths(build(graph, [BITS] + [sq.Categorical(4)] * 15, width=4), Sum)
    assert set(build(regions.chain(20), sq.Categorical(1), width=4).widths) == {1}
    assert 4 in widths(build(regions.chain(20), BITS, width=[4, 1, 4]), Sum)


@pytest.mark.parametrize("kind", ["all", "one"])
def test_unsharing_past_the_size_limit_is_refused(kind, monkeypatch):
    monkeypatch.setattr("squnitary.regions.unshare.MAX_ADDED", {"U4": 100, "U2": 100})
    with pytest.raises(ValueError, match="would add .* partitions"):
        build(regions.poon_domingos(4, 4), sq.Categorical(10**9), width=2, witnesses=kind)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"width": 0}, ValueError, "width must be an integer"),
        ({"width": [4, 2.5]}, ValueError, "not 2.5"),
        ({"width": []}, ValueError, "empty"),
        ({"input_width": "4"}, ValueError, "input_width"),
        ({"product": "tucker"}, ValueError, "'kronecker' or 'hadamard', not 'tucker'"),
        ({"witnesses": 1}, ValueError, "'all' or 'one'"),
        ({"inputs": [BITS]}, ValueError, "2 variables but inputs has 1"),
        ({"inputs": [BITS, 2]}, TypeError, r"inputs\[1\] is 2"),
        ({"inputs": sq.Categorical}, TypeError, "must be a basis"),
        ({"graph": (0, 1)}, TypeError, "RegionGraph"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        build(**{"graph": regions.chain(2), "inputs": BITS, "width": 2, **options})


def shuffled_chain(n):
    tree, *rest = np.random.default_rng(0).permutation(n).tolist()
    for variable in rest:
        tree = (tree, variable) if variable % 2 else (variable, tree)
    return build(regions.from_nested(tree), BITS, width=4)


def test_a_deep_chain_in_any_order_takes_linear_memory():
    peaks = []
    for n in 1_000, 4_000:
        tracemalloc.start()
        circuit = shuffled_chain(n)
        assert sq.check(circuit).failures == ()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert not any(span.holes for span in circuit.scopes.spans)
    assert peaks[1] < 5 * peaks[0]


def test_a_circuit_prints_a_line_for_each_layer_until_it_is_huge():
    lines = str(build(regions.chain(2), BITS, width=4)).splitlines()
    assert [" ".join(line.split()) for line in lines[2:]] == [
        "1 = input Categorical(states=2) width 2 weight 2×2 variable 1",
        "2 = kronecker 0, 1 width 4 variables 0-1",
        "3 = sum 2 width 1 weight 1×4 variables 0-1",
    ]
    assert "… 238 more …" in str(build(regions.chain(100), BITS, width=4))


def test_each_variable_may_have_an_input_width_of_its_own():
    graph = sq.regions.from_nested(({0, 2}, 1))
    circuit = sq.circuit.build(graph, sq.Categorical(10), width=4, input_width=[2, 10, 12])
    assert [circuit.widths[layer] for [layer] in circuit.input_layers] == [2, 10, 10]
    with pytest.raises(ValueError, match="3 variables but input_width has 2"):
        sq.circuit.build(graph, sq.Categorical(10), width=4, input_width=[2, 2])


def test_a_subclass_of_a_layer_is_refused():
    class Sparse(sq.circuit.Sum):
        pass

    with pytest.raises(TypeError, match="Layer 1 is a Sparse, a subclass"):
        sq.circuit.Circuit([sq.circuit.Input(0, 2), Sparse((0,), 1)], [sq.Categorical(2)])
