import copy
from itertools import combinations
from types import SimpleNamespace

import graphs
import numpy as np
import oracle
import pytest
from hypothesis import given

import squnitary as sq
from squnitary.circuit import Circuit, CircuitError, Hadamard, Input, Kronecker, Sum
from squnitary.circuit.properties import require, witnesses


def circuit(*layers):
    variables = 1 + max(layer.variable for layer in layers if isinstance(layer, Input))
    return Circuit(layers, [sq.Categorical(4)] * variables)


X = Input(0, 2)
Y = Input(1, 2)
Z = Input(2, 2)
LEFT = [Hadamard((0, 1)), Hadamard((6, 2))]
RIGHT = [Hadamard((4, 5)), Hadamard((3, 8))]
# (conditions that fail, layer, variable): circuit
FAILING = {
    (("smoothness",), 4, 1): circuit(X, Y, Kronecker((0, 1)), X, Sum((2, 3), 1)),
    (("decomposability", "structured decomposability"), 3, 1): circuit(
        X, Y, Y, Hadamard((0, 1, 2)), Sum((3,), 1)
    ),
    (("structured decomposability",), 9, 0): circuit(
        X, Y, Z, X, Y, Z, *LEFT, *RIGHT, Sum((7, 9), 1)
    ),
    (("U1",), 2, 1): circuit(X, Y, Input(1, 3), Sum((1, 2), 2), Hadamard((0, 3)), Sum((4,), 1)),
    (("U2", "U4"), 4, 0): circuit(X, Y, Hadamard((0, 1)), Kronecker((0, 1)), Sum((2, 3), 1)),
    (("U3",), 2, 1): circuit(X, Y, Sum((1,), 3), Kronecker((0, 2)), Sum((3,), 1)),
    (("U4",), 5, 1): circuit(X, X, Y, Hadamard((0, 2)), Kronecker((2, 1)), Sum((3, 4), 1)),
}


@pytest.mark.parametrize(("conditions", "layer", "variable"), FAILING, ids=str)
def test_each_check_names_the_layer_and_variable_that_fail_it(conditions, layer, variable):
    report = sq.check(FAILING[conditions, layer, variable])
    assert [(f.condition, f.layer, f.variable) for f in report.failures] == [
        (condition, layer, variable) for condition in conditions
    ]
    verdict = "lacks" if conditions[0] in ("structured decomposability", "U4") else "FAILS"
    assert ("FAILS" in str(report)) == (not report.unitary)
    assert f"{verdict}  {conditions[0]}" in str(report) and f"layer {layer} (" in str(report)
    assert f"variable {variable}" in report.failures[0].message
    flags = report.smooth, report.decomposable, report.structured
    assert (*flags, report.u1, report.u2, report.u3, report.u4).count(False) == len(conditions)


@pytest.mark.parametrize("unitary", [True, False])
@pytest.mark.parametrize("case", FAILING, ids=str)
def test_each_kind_of_weight_requires_its_own_conditions(case, unitary):
    spared = ["structured decomposability", "U4"] if unitary else ["U1", "U2", "U3", "U4"]
    if case[0][0] in spared:
        assert require(FAILING[case], unitary) is None
        return
    with pytest.raises(CircuitError, match=f"This circuit fails {case[0][0]}") as raised:
        require(FAILING[case], unitary)
    assert copy.copy(raised.value).report == sq.check(FAILING[case])


def test_a_witness_must_keep_every_pair_of_branches_apart():
    one = [Input(v, 1) for v in (0, 0, 1, 1)]
    three = circuit(*one, Hadamard((0, 2)), Hadamard((0, 3)), Hadamard((1, 2)), Sum((4, 5, 6), 1))
    assert witnesses(three) == {7: ()} and not sq.check(three).u2


@given(graphs.non_structured(7) | graphs.trees(), graphs.seeds)
def test_the_checks_agree_with_their_definitions_on_sets(graph, seed):
    options = [{"unitary": False}, {"witnesses": "one"}, {}][seed % 3]
    built = sq.circuit.build(graph, sq.Categorical(8), width=2, **options)
    splits = {}
    expected = {}

    def scope(layers):
        return frozenset(built.layers[i].variable for i in layers if not built.layers[i].inputs)

    for index, layer in enumerate(built.layers):
        reaches = [built.reach(i) for i in layer.inputs]
        whole = scope(built.reach(index))
        if isinstance(layer, Kronecker):
            splits.setdefault(whole, set()).add(frozenset(map(scope, reaches)))
        elif len(reaches) > 1:
            shared = (scope(a & b) for a, b in combinations(reaches, 2))
            expected[index] = tuple(sorted(whole.difference(*shared)))
    report = sq.check(built)
    assert witnesses(built) == expected
    assert report.structured == all(len(ways) == 1 for ways in splits.values())
    assert report.u2 == all(expected.values())
    assert report.u4 == all(witness == built.scope(i) for i, witness in expected.items())


TWO_BRANCHES = FAILING[("U4",), 5, 1]


def model(changes=(), dtype=np.complex128):
    weights = oracle.random_weights(TWO_BRANCHES, 0)
    weights |= {index: change(weights) for index, change in dict(changes).items()}
    weights = {index: weight.astype(dtype) for index, weight in weights.items()}
    return SimpleNamespace(circuit=TWO_BRANCHES, layer_weights=lambda: weights)


@pytest.mark.parametrize(("dtype", "error"), [(np.complex64, 1e-6), (np.complex128, 1e-13)])
def test_semi_unitary_weights_measure_near_zero(dtype, error):
    report = sq.check(model(dtype=dtype))
    assert report.unitary and report.u1_error < error and report.u3_error < error


def test_u1_is_measured_across_all_input_layers_of_a_variable():
    report = sq.check(model({1: lambda weights: weights[0]}))
    assert [(f.layer, f.variable) for f in report.failed("U1")] == [(1, 0)]
    assert report.u1_error == pytest.approx(1) and report.u3


def test_drift_and_nan_fail_u3():
    drifted = model({5: lambda weights: 1.01 * weights[5]})
    assert sq.check(drifted).u3_error == pytest.approx(0.0201)
    assert not sq.check(drifted).u3 and sq.check(drifted, tolerance=0.03).u3
    assert not sq.check(model({5: lambda weights: np.nan * weights[5]})).u3


def test_a_mixture_names_the_component_that_fails():
    report = sq.check(SimpleNamespace(components=[model(), model({5: lambda w: 2 * w[5]})]))
    assert [f.component for f in report.failed("U3")] == [1]
    assert report.u3_error == pytest.approx(3) and "Component 1: U3 fails" in str(report)


def test_a_report_stays_short_when_every_layer_fails():
    report = sq.check(
        sq.circuit.build(sq.regions.chain(99), sq.Categorical(2), width=3, unitary=False)
    )
    assert len(report.failed("U1")) == 10 and len(str(report).splitlines()) == 11


def test_a_region_graph_is_not_checked_as_a_circuit():
    with pytest.raises(TypeError, match="sq.circuit.build"):
        sq.check(sq.regions.chain(2))


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([X, Input(1, 3), Hadamard((0, 1)), Sum((2,), 1)], "one width"),
        ([X, Y, Kronecker((0, 1))], "root, layer 2, has width 4"),
        ([X, Y, Sum((0,), 1)], "Layer 1 does not feed the root"),
        ([X, Sum((1,), 1)], "only read layers before it"),
        ([Y, Sum((0,), 1)], "Variable 0 has a basis but no input layer"),
        ([X, Sum((0,), 0)], "width of layer 1 must be an integer of at least 1"),
    ],
)
def test_layers_that_do_not_fit_together_are_refused(layers, message):
    with pytest.raises(ValueError, match=message):
        circuit(*layers)
