import importlib
import math
import os
import sys

import numpy as np
import pytest
from structured import normalised, state, unitary_model

import squnitary as sq
from squnitary.networks import entanglement, from_quimb, overlap, to_quimb

os.environ.setdefault("NUMBA_DISABLE_JIT", "1")  # quimb compiles for longer than it would run
qtn = pytest.importorskip("quimb.tensor")
pytestmark = pytest.mark.usefixtures("x64")


def random_state(sites, seed, bond=5):
    rng = np.random.default_rng(seed)
    shapes = [(bond, 2), *[(bond, bond, 2)] * (sites - 2), (bond, 2)]
    mps = qtn.MatrixProductState([rng.normal(size=s) + 1j * rng.normal(size=s) for s in shapes])
    return mps / mps.norm()


def test_amplitudes_marginals_entropies_and_overlaps_agree_with_quimb():
    mps = random_state(8, 0)
    other = random_state(8, 1)
    model = from_quimb(mps)
    x = np.random.default_rng(0).integers(2, size=(4, 8))
    amplitudes = [mps.isel({f"k{i}": v for i, v in enumerate(row)}).contract() for row in x]
    np.testing.assert_allclose(np.exp(model.log_amplitude(x)), amplitudes, atol=1e-12)

    density = mps.partial_trace_exact((2, 5), optimize="greedy")
    marginals = np.exp(model.log_marginal(x, np.isin(range(8), (2, 5))))
    np.testing.assert_allclose(marginals, density.diagonal()[2 * x[:, 2] + x[:, 5]], atol=1e-12)

    for bond in range(1, 8):
        bits = entanglement(model, range(bond)).entropy / math.log(2)
        assert bits == pytest.approx(mps.copy().entropy(bond), abs=1e-10)
    assert overlap(model, from_quimb(other)) == pytest.approx(mps.H @ other, abs=1e-12)


def test_an_mps_comes_back_as_an_mps():
    mps = random_state(6, 0)
    exported = to_quimb(from_quimb(mps))
    assert isinstance(exported, qtn.MatrixProductState)
    assert mps.H @ exported == pytest.approx(1)
    assert (
        from_quimb(mps).circuit == sq.networks.from_mps(sq.networks.to_mps(from_quimb(mps))).circuit
    )


@pytest.mark.parametrize("tree", [0, (0, 1), ((0, 3), ((1, 4), 2)), (((0, 1), (2, 3)), 4)])
def test_a_tree_goes_to_quimb_and_back(tree):
    model = unitary_model(sq.regions.from_nested(tree), sq.Categorical(3), width=2)
    network = to_quimb(model)
    np.testing.assert_allclose(np.ravel(network.to_dense()), state(model).ravel(), atol=1e-12)
    assert overlap(model, from_quimb(network)) == pytest.approx(1)


def test_a_plain_network_needs_its_variables_named():
    rng = np.random.default_rng(0)
    a = qtn.Tensor(rng.normal(size=(2, 2, 3, 2)), ["y", "bond", "twin", "z"])
    network = a & qtn.Tensor(rng.normal(size=(3, 2, 4)), ["twin", "bond", "x"])
    with pytest.raises(ValueError, match="indices="):
        from_quimb(network)
    expected = normalised(network.contract(output_inds=["x", "y", "z"]).data)
    np.testing.assert_allclose(state(from_quimb(network, indices="xyz")), expected, atol=1e-12)


def test_a_ring_is_refused_and_the_array_functions_point_here():
    ring = qtn.MatrixProductState([np.ones((2, 2, 2))] * 4)
    with pytest.raises(ValueError, match="closes a loop"):
        from_quimb(ring)
    with pytest.raises(TypeError, match="from_quimb"):
        sq.networks.from_mps(ring)


def test_quimb_is_optional(monkeypatch):
    for name in ("quimb", "quimb.tensor"):
        monkeypatch.setitem(sys.modules, name, None)
    importlib.reload(sq.networks.exchange)
    with pytest.raises(ImportError, match=r"squnitary\[quimb\]"):
        to_quimb(sq.networks.from_mps([np.ones((1, 2, 1))]))
