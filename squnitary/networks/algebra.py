"""Models from models: canonical form, compression and products.

Each function turns a model into a tree on the host (_compiler/host), and the result into a model.
"""

from collections.abc import Mapping
from typing import Literal, overload

import numpy as np
from jax.typing import ArrayLike, DTypeLike

from squnitary._checks import require_integer
from squnitary._compiler.host.algebra import product, truncate
from squnitary._compiler.host.canonical import Network, require_tree_network
from squnitary._compiler.host.tree import Tree, to_circuit
from squnitary.circuit.build import MAX_WIDTH
from squnitary.circuit.ir import Circuit, require_weight_shapes
from squnitary.models import Model


def canonicalize(model: Model, *, keep_rare_rows: bool = True) -> Model:
    """A unitary model with the amplitude ψ / √Z of any structured model, and so with the same p.

    Every product becomes a Kronecker product, and each width shrinks to what U1 and U3 allow.

    Args:
        model: A structured model with unitary or free weights. The result has its dtype.
        keep_rare_rows: False accepts a result that is exact only as a whole state, and so on all
            rows but some whose amplitude is below the rounding of the likeliest.

    Raises:
        TypeError: `model` is not a `Model`. For a mixture, pass one of its components.
        CircuitError: Its circuit is not structured.
        ValueError: The unitary form would lose rare rows, a weight is not finite, ψ is zero
            everywhere, or the result would hold more than 2²⁹ numbers.

    Example:
        >>> free = sq.compile(sq.regions.chain(4), sq.Categorical(2), width=2, unitary=False)
        >>> sq.canonicalize(free).unitary
        True
    """
    network = network_of(model)
    if keep_rare_rows and network.loses_rare_rows(model.dtype):
        raise ValueError(
            f"A unitary model in {model.dtype} cannot hold this model's rare rows: their "
            "amplitudes would be differences of far larger terms. Keep the model as it is, since "
            "free weights answer every query, or accept the loss with keep_rare_rows=False."
        )
    return to_model(network.canonical, model.dtype)


def from_circuit(
    circuit: Circuit, weights: Mapping[int, ArrayLike], *, dtype: DTypeLike | None = None
) -> Model:
    """The normalised model of a structured circuit with any weights.

    It is unitary, unless that would lose rare rows. It then has free weights in the given gauge.
    This also takes free weights on sums with several inputs, which a `Model` cannot hold.

    Args:
        circuit: A smooth, structured circuit.
        weights: By layer, with the shapes in `circuit.weight_shapes`.
        dtype: By default real if all weights are, and as precise as JAX is set to be.

    Raises:
        ValueError: A weight is missing or has another shape, or as in `canonicalize`.

    Example:
        >>> circuit = sq.circuit.build(sq.regions.chain(3), sq.Categorical(2), width=2)
        >>> weights = {layer: np.ones(shape) for layer, shape in circuit.weight_shapes.items()}
        >>> uniform = sq.networks.from_circuit(circuit, weights)
    """
    require_tree_network(circuit)
    matrices = {index: np.asarray(weight) for index, weight in weights.items()}
    require_weight_shapes(circuit, matrices)
    return to_model(Network(circuit, matrices).faithful(dtype), dtype)


def compress(
    model: Model,
    width: int | None = None,
    *,
    input_width: int | None = None,
    cutoff: float = 0.0,
) -> tuple[Model, float]:
    """Narrow a model: each cut keeps the leading eigenvectors of its reduced density matrix.

    Args:
        model: A structured model.
        width: The most eigenvectors that a cut keeps. None for no cap.
        input_width: The cap at the cuts around single variables. By default `width`.
        cutoff: A cut keeps fewer if the eigenvalues that it leaves out add up to less than this.

    Returns:
        A unitary model, and the sum ε of all eigenvalues left out: 1 − |⟨old|new⟩|² ≤ ε.
        A model that is narrow enough already keeps its rare rows, if need be in free weights.

    Raises:
        ValueError: There is neither a cap nor a cutoff, one is out of range, or as in
            `canonicalize`.

    Example:
        >>> narrow, discarded = sq.compress(model, width=4)
    """
    if width is None and input_width is None and not cutoff:
        raise ValueError("compress needs a width, an input_width or a cutoff.")
    for name, value in (("width", width), ("input_width", input_width)):
        if value is not None:
            require_integer(name, value, most=MAX_WIDTH)
    if not 0 <= cutoff < 1:
        raise ValueError(f"cutoff must be at least 0 and below 1, not {cutoff!r}.")
    return _compressed(network_of(model), width, input_width or width, cutoff, model.dtype)


def _compressed(
    network: Network, width: int | None, input_width: int | None, cutoff: float, dtype: np.dtype
) -> tuple[Model, float]:
    """`compress`, after its checks."""
    tree, discarded = network.canonical, 0.0
    if width or input_width or cutoff:
        tree, discarded = truncate(tree, width, input_width, cutoff)
    if not cutoff and discarded < np.finfo(dtype).eps ** 2:
        # Nothing had to go, and the rotations of a truncation would cost rare rows for no gain.
        whole = network.faithful(dtype)
        caps = [(width if node.children else input_width) or np.inf for node in whole.nodes]
        if all(len(node.tensor) <= cap for node, cap in zip(whole.nodes, caps, strict=True)):
            return to_model(whole, dtype), 0.0
    return to_model(tree, dtype), discarded


@overload
def multiply(
    a: Model, b: Model, width: int | None = None, *, return_discarded: Literal[False] = False
) -> Model: ...


@overload
def multiply(
    a: Model, b: Model, width: int | None = None, *, return_discarded: Literal[True]
) -> tuple[Model, float]: ...


def multiply(
    a: Model, b: Model, width: int | None = None, *, return_discarded: bool = False
) -> Model | tuple[Model, float]:
    """The model with the amplitude ψₐ ψ_b, normalised, and so with p ∝ pₐ p_b.

    Its widths are the products of the two models', at most. A discrete variable gets a
    `Categorical` basis, and a continuous one the basis of its own kind that holds the products.
    It has the charges of both, and is unitary unless that would lose rare rows.

    Args:
        a, b: Structured models on one tree, whose variables have the same domains. The root of b
            may be on another bond, as in a chain read from the other end. The result has a's.
        width: Compress the product to this width, as `compress` does.
        return_discarded: Return a pair of the model and the weight that compressing it lost.

    Raises:
        ValueError: The trees or the domains differ, no row is possible under both models, a
            continuous basis is your own, or as in `canonicalize`.

    Example:
        >>> sharper = sq.multiply(model, model, width=8)  # p², normalised
    """
    if width is not None:
        width = require_integer("width", width, most=MAX_WIDTH)
    # One model may favour just the rows that the other's canonical form would lose.
    network = Network(*to_circuit(product(network_of(a).given, network_of(b).given)))
    dtype = np.result_type(a.dtype, b.dtype)
    model, discarded = _compressed(network, width, width, 0.0, dtype)
    return (model, discarded) if return_discarded else model


def require_model(model: object) -> None:
    """Raise unless it is one structured model."""
    if not isinstance(model, Model):
        hint = " Pass one of its components." if hasattr(model, "components") else ""
        raise TypeError(f"Expected a Model, not a {type(model).__name__}.{hint}")
    require_tree_network(model.circuit)


def network_of(model: Model) -> Network:
    """The state of a structured model on the host. The errors are those of `canonicalize`."""
    require_model(model)
    return model._network()


def to_model(tree: Tree, dtype: DTypeLike | None) -> Model:
    """A model with the tree's weights and charges. It is unitary if the tree is canonical."""
    return Model.from_layer_weights(*to_circuit(tree), unitary=tree.is_canonical, dtype=dtype)
