import itertools
from types import SimpleNamespace

import graphs
import hypothesis.strategies as st
import numpy as np
import oracle
import pytest
from hypothesis import given

import squnitary as sq
from squnitary import units
from squnitary.units import Input, Product, Sum, UnitCircuit

BITS = [sq.Categorical(2)] * 2


def grid(circuit):
    """Quadrature points of all variables, and their weights."""
    nodes, weights = zip(*(basis.quadrature() for basis in circuit.bases), strict=True)
    return np.array([*itertools.product(*nodes)]), np.prod([*itertools.product(*weights)], axis=1)


def values(circuit, x):
    tables = []
    for unit in circuit.units:
        if isinstance(unit, Input):
            tables.append(
                circuit.bases[unit.variable].functions(x[:, unit.variable]) @ unit.coefficients
            )
        elif isinstance(unit, Product):
            tables.append(np.prod([tables[i] for i in unit.inputs], axis=0))
        else:
            tables.append(
                sum(w * tables[i] for w, i in zip(unit.weights, unit.inputs, strict=True))
            )
    return tables


def integrate_norm(circuit):
    x, weights = grid(circuit)
    return weights @ np.abs(values(circuit, x)[-1]) ** 2


def two_terms(f, g, h=(1, 2), k=(3, 1), bases=BITS):
    """0.5 f(x0) h(x1) − 2i k(x1) g(x0)"""
    inputs = [Input(0, f), Input(0, g), Input(1, h), Input(1, k)]
    return UnitCircuit([*inputs, Product((0, 2)), Product((3, 1)), Sum((4, 5), (0.5, -2j))], bases)


def generate(seed, functions):
    """Sums that deal out one variable's functions, and split their scopes in any way."""
    rng = np.random.default_rng(seed)
    added = []
    pools = [functions(rng) for _ in range(3)]

    def add(unit):
        added.append(unit)
        return len(added) - 1

    def product(allowed):
        if len(allowed) == 1:
            ((variable, choices),) = allowed.items()
            return add(Input(variable, pools[variable][rng.choice(choices)]))
        order = rng.permutation([*allowed]).tolist()
        return add(
            Product([node({v: allowed[v] for v in part}) for part in (order[:1], order[1:])])
        )

    def node(allowed):
        variable = rng.choice([*allowed]).item()
        hands = np.array_split(rng.permutation(allowed[variable]), min(2, len(allowed[variable])))
        inputs = [product(allowed | {variable: hand}) for hand in hands]
        return add(Sum(inputs, rng.normal(size=(len(inputs), 2)) @ [1, 1j]))

    node(dict.fromkeys(range(3), np.arange(3)))
    return UnitCircuit(added, [sq.Categorical(3)] * 3)


def indicators(rng):
    return np.diag(rng.normal(size=3))


def orthogonal(rng):
    return np.linalg.qr(rng.normal(size=(3, 3, 2)) @ [1, 1j])[0] * rng.uniform(0.5, 2, (3, 1))


def arbitrary(rng):
    return np.eye(3) + rng.normal(size=(3, 3)) * (rng.random((3, 3)) < 0.15)


@given(graphs.seeds, st.sampled_from([indicators, orthogonal]))
def test_regular_orthogonality_implies_orthogonality_which_gives_z_in_one_pass(seed, functions):
    circuit = generate(seed, functions)
    assert units.regular_orthogonality(circuit) and units.orthogonality(circuit)
    assert bool(units.determinism(circuit)) == (functions is indicators)
    assert units.log_norm(circuit) == pytest.approx(np.log(integrate_norm(circuit)), abs=1e-10)


@given(graphs.seeds)
def test_verdicts_and_their_counter_examples_agree_with_enumeration(seed):
    circuit = generate(seed, arbitrary)
    x, _ = grid(circuit)
    c = values(circuit, x)
    sums = [unit for unit in circuit.units if isinstance(unit, Sum)]
    products = [c[i] * c[j].conj() for s in sums for i, j in itertools.combinations(s.inputs, 2)]
    deterministic = units.determinism(circuit)
    orthogonal = units.orthogonality(circuit, 1e-12)
    assert bool(deterministic) == (not np.any(products))
    assert bool(orthogonal) == np.allclose(np.sum(products, axis=1), 0, atol=1e-12)
    if not deterministic:
        (i, j) = deterministic.pair
        point = deterministic.point
        assert (c[i] * c[j])[(x[:, [*point]] == [*point.values()]).all(axis=1)].all()
    if not orthogonal:
        (i, j) = orthogonal.pair
        absent = 3 - len(circuit.skeleton.scope(orthogonal.unit))
        assert orthogonal.inner_product == pytest.approx(np.vdot(c[j], c[i]) / 3**absent)


def test_phases_matter_in_an_orthogonal_circuit_but_not_in_a_deterministic_one():
    for f, g, deterministic in [((1, 0), (0, 2), True), ((1, 1), (1, -1), False)]:
        circuit = two_terms(f, g)
        flipped = UnitCircuit([*circuit.units[:-1], Sum((4, 5), (0.5, 2))], BITS)
        x, _ = grid(circuit)
        assert units.orthogonality(circuit) and bool(units.determinism(circuit)) == deterministic
        assert np.allclose(abs(circuit.amplitude(x)), abs(flipped.amplitude(x))) == deterministic
        assert integrate_norm(circuit) == pytest.approx(integrate_norm(flipped))


def test_continuous_variables_are_integrated():
    bases = [sq.Fourier(2, -1, 3), sq.Hermite(2)]
    good = two_terms((1, 1j), (1, -1j), bases=bases)
    bad = two_terms((1, 1j), (1, 0), bases=bases)
    assert units.log_norm(good) == pytest.approx(np.log(integrate_norm(good)))
    assert not units.determinism(good)
    x, weights = grid(bad)
    c = values(bad, x)
    assert units.orthogonality(bad).inner_product == pytest.approx(weights @ (c[4] * c[5].conj()))
    assert good.amplitude([[3.5, 0.0]]) == 0


def test_z_is_refused_where_one_pass_would_be_wrong():
    circuit = two_terms((1, 1j), (0, 1))
    with pytest.raises(ValueError, match="Orthogonality fails at sum unit 6: its inputs 4 and 5"):
        units.log_norm(circuit)
    assert np.exp(units.log_norm(circuit, verify=False)) != pytest.approx(integrate_norm(circuit))


def test_orthogonality_needs_neither_half_of_regular_orthogonality():
    circuit = two_terms((1, 1), (1, -1))
    verdict = units.regular_orthogonality(circuit)
    assert units.basis_decomposability(circuit) and units.orthogonality(circuit)
    assert (verdict.pair, verdict.variable, verdict.inner_product) == ((2, 3), 1, 5)
    dense = sq.circuit.build(sq.regions.chain(2), BITS, width=2)
    circuit = units.expand(dense, oracle.random_weights(dense, 0))
    verdict = units.basis_decomposability(circuit)
    assert (verdict.unit, verdict.pair, verdict.variable) == (8, (4, 5), 0)
    assert units.orthogonality(circuit) and not units.regular_orthogonality(circuit)


def test_equal_input_units_are_one_function():
    assert units.regular_orthogonality(two_terms((1, 1), (1, -1), (1, 2), (1, 2)))
    assert not units.basis_decomposability(two_terms((1, 1), (1, 1), (1, 2), (1, 2)))


@given(graphs.circuits(4), graphs.seeds)
def test_a_unitary_circuit_expands_to_an_orthogonal_one_with_the_same_amplitude(circuit, seed):
    weights = oracle.random_weights(circuit, seed)
    expanded = units.expand(SimpleNamespace(circuit=circuit, layer_weights=lambda: weights))
    x, _ = grid(circuit)
    assert np.allclose(expanded.amplitude(x), oracle.amplitude(circuit, weights, x))
    assert units.orthogonality(expanded) and units.log_norm(expanded) == pytest.approx(0, abs=1e-10)


def test_a_long_ghz_chain_is_regular_and_its_z_does_not_overflow():
    circuit = sq.circuit.build(sq.regions.chain(1200), BITS[0], width=2)
    known = {(2, 2): 2 * np.eye(2), (2, 4): np.eye(4)[[0, 3]], (1, 4): [[1, 0, 0, 1]]}
    ghz = units.expand(circuit, {i: known[shape] for i, shape in circuit.weight_shapes.items()})
    assert units.log_norm(ghz) == pytest.approx(np.log(2) + 1200 * np.log(4))


def test_checks_by_table_stop_at_their_budget(monkeypatch):
    monkeypatch.setattr("squnitary.units.conditions.MAX_ENTRIES", 10)
    with pytest.raises(ValueError, match="more than 10 entries"):
        units.orthogonality(two_terms((1, 1), (1, -1)))


def test_a_circuit_and_a_verdict_print_readably():
    circuit = two_terms((1, 1), (1, -1))
    assert str(circuit).endswith("6 = 0.5 u4 + (0-2j) u5") and "[1, -1] · φ(x0)" in str(circuit)
    assert str(units.orthogonality(circuit)) == "Orthogonality holds."
    assert str(units.determinism(circuit)).endswith("both non-zero at x0 = 0, x1 = 0.")


F = Input(0, (1, 0))
G = Input(1, (1, 0))
LARGE = sq.circuit.build(sq.regions.chain(3), sq.Categorical(200), width=200)
REFUSED = {
    "unit 2 is not smooth": lambda: units.log_norm(UnitCircuit([F, G, Sum((0, 1), (1, 1))], BITS)),
    "not decomposable": lambda: units.determinism(UnitCircuit([F, G, Product((0, 1, 1))], BITS)),
    "3 coefficients": lambda: two_terms((1, 2, 3), (1, 1)),
    "2 units has 1 weights": lambda: Sum((0, 1), (1,)),
    "finite numbers": lambda: Input(0, (1, np.nan)),
    "reads layer 5.*Each unit": lambda: UnitCircuit([F, G, Product((0, 5))], BITS),
    "Column 1 holds 0.5": lambda: two_terms((1, 1), (1, 0)).amplitude([[0, 0.5]]),
    "units and weights": lambda: units.expand(LARGE, {}),
    "Layer 0 needs a weight": lambda: units.expand(graphs.random_circuit(2, 0), {}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_refused_with_its_cause(message):
    with pytest.raises(ValueError, match=message):
        REFUSED[message]()
