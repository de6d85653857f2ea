"""Initial weights that are fitted to the data, in NumPy. Each model's `start_from` calls this.

A circuit gets a spectral fit, from the inputs up. An input layer holds smooth functions of its
variable, the first being the square root of its marginal. A sum keeps the directions that the rows
occupy most among its inputs: the leading eigenvectors of the data's reduced density matrix. The
components of a mixture each get that fit to one cluster of the rows, and a tied chain starts as a
Markov model.

Rows are (rows, variables) with NaN for a missing value, and `row_weights` is (rows,).
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

import jax
import numpy as np
from scipy import special
from scipy.ndimage import gaussian_filter1d

from squnitary import _planar
from squnitary._compiler.host.forward import forward
from squnitary._compiler.lower.layout import Stack, layout_of, within_sectors
from squnitary._compiler.lower.nodes import InputShape, fuse, is_one_hot
from squnitary._compiler.rows import runs
from squnitary._orthonormal import orthonormalize
from squnitary.bases import Basis, Continuous, Warped
from squnitary.bases.cosine import warped_cosines
from squnitary.circuit.ir import Circuit
from squnitary.layers import SumKind
from squnitary.layers.block_product import BlockProduct

Generator = np.random.Generator
Context = tuple[int, ...]  # the last few symbols of a sequence

# Noise lets the units that the fit leaves empty learn. It is the length of the noise in one row.
NOISE = 0.02
INPUT_NOISE = 0.002  # more would put zeros on rare values
CHAIN_NOISE = 0.1

PRIOR_ROWS = 4  # spread evenly over a variable's values
DECAY = 0.75  # input function k counts DECAY ** k, which blurs each row over nearby values
LATER_TERMS = 0.3  # the amplitude of a sum's other inputs, beside its first
OTHER_CLUSTERS = 0.05  # how much a row counts, in all, in the clusters that it is not in
SPECTRAL_ROWS = 4096
SPECTRAL_VALUES = 2**27  # rows × the widths of all layers
LONGEST_CONTEXT = 8
COUNTED_SYMBOLS = 2**17  # from which the contexts are chosen

MOST_UNCOVERED = 0.1  # the fraction of a variable's values that may lie beyond its basis
_LEAST_SPREAD = 0.01  # of the data, in units of the finest detail that a basis can draw

_LEAST_CHANCE = 1e-4  # weights are not random if random ones are this rarely as extreme

_ROUGH_ROWS = 20  # for each direction, in the first steps of a subspace iteration
_CLUSTER_ROUNDS = 10
_GAUGE_ROUNDS = 30
_LEAST_EIGENVALUE = 1e-3  # contexts with one future make the gauge singular
_BINS = 1024
_BLOCK_SIZE = 1 << 22  # numbers at a time: a basis at all its nodes is quadratic in its size


def require_covered(bases: Sequence[Basis], rows: np.ndarray) -> None:
    """Raise a ValueError if no weights could fit the rows, because a basis is in the wrong units.

    That is so if much of a variable's data lies where its basis has no density, or if the data of
    all variables of a basis is far narrower than anything that the basis can draw.
    """
    by_basis = defaultdict(list)
    for variable, basis in enumerate(bases):
        if isinstance(basis, Continuous):
            by_basis[basis].append(variable)
    for basis, variables in by_basis.items():
        values = rows[:, variables]
        low, high = basis._reach()
        outside = ((values < low) | (values > high)).sum(0)
        is_uncovered = outside > MOST_UNCOVERED * (~np.isnan(values)).sum(0)
        known = values[np.isfinite(values)]
        detail = (high - low) / basis.size
        # A few values may be close by chance.
        is_unresolved = (
            len(known) >= 32 and 0 < np.ptp(known.astype(float)) < _LEAST_SPREAD * detail
        )
        for column in np.flatnonzero(is_uncovered | is_unresolved)[:1]:
            raise ValueError(
                f"Variable {variables[column]} has values from {np.nanmin(values[:, column]):.6g} "
                f"to {np.nanmax(values[:, column]):.6g}, but its basis {basis!r} spans {low:.4g} "
                f"to {high:.4g}. Give the basis the data's range, or its center and scale, or "
                "standardise the data."
            )


def looks_random(weights: Sequence[jax.Array]) -> bool:
    """Whether these matrices could be random, as `compile` draws them. Those from a start cannot.

    The first row of a random matrix points in a uniform direction, so any k of its n real numbers
    hold a share of its squared length that follows Beta(k/2, (n − k)/2). A start makes the first
    entry large and the row nearly real, and training keeps much of both. Each of these shares gives
    a p-value for each matrix, and Fisher's method joins them: −Σ log p follows a gamma law.
    """
    by_first_entry = [np.zeros(0)]
    by_real_parts = [np.zeros(0)]
    for array in map(np.asarray, weights):
        if array.ndim < 3 and len(array) == 1:
            continue  # a lone row, such as a mixture's amplitudes, is not drawn at random
        rows = array.reshape(-1, *array.shape[-2:])[:, 0].astype(complex)
        rows = rows[(rows != 0).sum(1) > 1]  # charges leave zeros, which do not count
        entries = (rows != 0).sum(1)
        squares = np.square(np.abs(rows))
        first = squares[np.arange(len(rows)), (rows != 0).argmax(1)] / squares.sum(1)
        half = _planar.count_parts(array.dtype) / 2
        by_first_entry.append(special.betaincc(half, half * (entries - 1), first))
        if np.iscomplexobj(array):
            real = np.minimum(np.square(np.real(rows)).sum(1) / squares.sum(1), 1)
            by_real_parts.append(special.betaincc(entries / 2, entries / 2, real))
    for chances in by_first_entry, by_real_parts:
        logs = np.log(np.unique(np.concatenate(chances)) + 1e-300)  # copies of a model count once
        if special.gammaincc(len(logs), -logs.sum()) < _LEAST_CHANCE:
            return False
    return True


def spectral_stacks(
    circuit: Circuit,
    unitary: bool,
    given: Sequence[jax.Array],
    rows: np.ndarray,
    row_weights: np.ndarray,
    rng: Generator,
) -> tuple[np.ndarray, ...]:
    """The stacks of the circuit's start. Those of a user's own kind of sum stay as `given`."""
    nodes = fuse(circuit)
    layout = layout_of(circuit)
    dtype = given[0].dtype
    variables: dict = {node.layer: node.variable for node in nodes}
    # With free weights, a product that joins its operands lets a unit meet only the same unit of
    # its neighbour. Such a circuit starts as a mixture would: each unit favours one range of
    # values, and sums blend them.
    terms = (term for node in nodes for term in node.terms)
    as_mixture = not unitary and any(term.kind.joins_operands for term in terms)
    arrays = [_noise(stack.shape, NOISE, dtype, rng) for stack in layout.stacks]
    arrays = within_sectors(circuit, arrays)
    for stack, array, given_array in zip(layout.stacks, arrays, given, strict=True):
        shape = stack.shapes[0]
        if shape.structure is not None and not isinstance(shape.structure.kind, BlockProduct):
            array[:] = np.asarray(given_array)[: len(array)]  # nothing is known of what they mean
        elif isinstance(shape, InputShape) and circuit.charges:
            # A sector's first unit weighs its states alike, and the noise gives the others.
            array += [_first_of_each_sector(circuit, layer) for [layer] in stack.members]
            orthonormalize(array)
        elif isinstance(shape, InputShape):
            columns = rows[:, [variables[layers[0]] for layers in stack.members]]
            functions = smooth_functions(shape.basis, columns, row_weights, stack.shape[1])
            array *= INPUT_NOISE / NOISE
            array += _bumps(functions) if as_mixture else functions
            if unitary:
                orthonormalize(array)
        elif as_mixture:
            array += _blend(stack)
    if not as_mixture:
        widths = sum(node.shape.width for node in nodes)
        count = min(SPECTRAL_ROWS, max(SPECTRAL_VALUES // widths, 64))
        chosen = np.sort(rng.permutation(len(rows))[:count])
        _fit_sums(circuit, layout.unpack(arrays), rows[chosen], row_weights[chosen], rng)
    for number, stack in enumerate(layout.stacks):
        if unitary and stack.is_unitary and number not in layout.input_stacks:
            orthonormalize(arrays[number])
    return arrays


def _noise(shape: tuple[int, ...], length: float, dtype: np.dtype, rng: Generator) -> np.ndarray:
    """Gaussian matrices whose rows have about this length."""
    size = shape[-1] * _planar.count_parts(dtype)
    noise = rng.standard_normal((*shape[:-1], size), np.finfo(dtype).dtype)
    return (noise * (length / size**0.5)).view(dtype)


def _fit_sums(
    circuit: Circuit, weights: dict, rows: np.ndarray, row_weights: np.ndarray, rng: Generator
) -> None:
    """Push the rows up the circuit as unit vectors, and fit each sum to those that reach it.

    `weights` are views of the stacks, by layer, and the fit is added to them in place.
    """

    def fitted(weight: np.ndarray, vectors: np.ndarray, layer: int) -> np.ndarray:
        if circuit.charges:
            # Rows of different charges cannot be blurred together, so an eigenvector would hold
            # just one. A sector's first unit takes the roots of its rows' shares of the columns.
            masses = _first_of_each_sector(circuit, layer) * (row_weights @ np.abs(vectors) ** 2)
            shares = masses / np.maximum(masses.sum(1, keepdims=True), 1e-30)
            leading = np.sqrt(shares).astype(np.float32)
            results = vectors @ leading.T
        else:
            leading, results = _leading_eigenvectors(vectors, row_weights, len(weight), rng)
        weight[: len(leading)] += leading
        spare = len(weight) - len(leading)
        return np.pad(results, ((0, 0), (0, spare))) if spare else results

    def at_input(index: int) -> np.ndarray:
        variable = nodes[index].variable
        return _unit_rows(_features(circuit.bases[variable], weights[index], rows[:, variable]))

    def at_sum(index: int, inputs: list[np.ndarray]) -> np.ndarray:
        later = [LATER_TERMS * term for term in inputs[1:]]
        vectors = np.hstack([inputs[0], *later]) if later else inputs[0]
        structure = nodes[index].shape.structure
        if structure is None:
            return _unit_rows(fitted(weights[index], vectors, index))
        if not isinstance(structure.kind, BlockProduct):
            x = vectors.reshape(-1, *structure.inputs).astype(weights[index][0].dtype)
            return _unit_rows(np.asarray(_apply_to_rows(structure.kind, weights[index], x)))
        for factor in weights[index]:  # each block is fitted as a dense sum is
            pairs = zip(factor, np.hsplit(vectors, len(factor)), strict=True)
            results = [fitted(block, part, index) for block, part in pairs]
            vectors = np.stack(results, 2).reshape(len(vectors), -1)
        return _unit_rows(vectors)

    nodes: dict = {node.layer: node for node in fuse(circuit)}
    forward(circuit, at_input, at_sum)


def _unit_rows(vectors: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(np.einsum("rk,rk->r", vectors.conj(), vectors).real)
    return vectors / np.maximum(lengths, 1e-30)[:, None]


def _first_of_each_sector(circuit: Circuit, layer: int) -> np.ndarray:
    """(width, columns): the entries that the charges allow, in the first unit of each charge."""
    allowed = circuit.allowed_entries(layer)
    return allowed & (allowed.cumsum(0) == 1)


@jax.jit(static_argnums=0)
def _apply_to_rows(kind: SumKind, weights: tuple[np.ndarray, ...], x: np.ndarray) -> jax.Array:
    return jax.vmap(kind.apply, in_axes=(None, 0))(weights, x)


def _features(basis: Basis, weight: np.ndarray, column: np.ndarray) -> np.ndarray:
    """An input layer's damped values. A missing value counts as the marginal, which is row 0."""
    is_known = np.isfinite(column)
    if isinstance(basis, Continuous):
        is_known &= (column >= basis.low) & (column <= basis.high)
    distinct, places = np.unique(column[is_known].astype(float), return_inverse=True)
    functions = basis.scaled_functions(distinct)[0]
    table = functions @ (weight if np.iscomplexobj(functions) else np.real(weight)).T
    value = np.zeros((len(column), len(weight)), "complex64" if table.dtype.kind == "c" else "f4")
    value[:, 0] = 1
    damped = table * np.maximum(DECAY ** np.arange(len(weight)), 1e-3)
    value[is_known] = damped.astype(value.dtype)[places]
    return value


def _leading_eigenvectors(
    vectors: np.ndarray, row_weights: np.ndarray, count: int, rng: Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Those of Σ weight · vv†, conjugated and as rows; and the vectors in terms of them.

    This is randomised subspace iteration with 8 spare directions (Halko, Martinsson and Tropp,
    2011), which never forms that matrix. Its first steps only find the right neighbourhood, so they
    read a part of the rows.
    """
    subspace = rng.standard_normal((vectors.shape[1], count + 8), np.float32)
    row_weights = row_weights.astype(np.float32)[:, None]
    step = max(len(vectors) // (_ROUGH_ROWS * (count + 8)), 1)
    for rows in np.s_[::step], np.s_[step // 2 :: step], np.s_[:]:
        weighted = row_weights[rows] * (vectors[rows] @ subspace)
        subspace = np.linalg.qr((weighted.conj().T @ vectors[rows]).conj().T)[0]
    projected = vectors @ subspace
    _, rotation = np.linalg.eigh(projected.conj().T @ (row_weights * projected))
    leading = np.ascontiguousarray(rotation[:, ::-1][:, :count])
    return (subspace @ leading).T, projected @ leading


def _bumps(functions: np.ndarray) -> np.ndarray:
    """From cosines to functions that each favour one range of values, by a damped cosine series."""
    k = np.arange(functions.shape[1])
    return np.cos(np.pi * np.outer(k + 0.5, k) / len(k)) * 0.5**k @ functions


def _blend(stack: Stack) -> np.ndarray:
    """A sum's matrix in the start as a mixture: the mean of all columns, and the nearest ones."""
    _, rows, columns = stack.shape
    if stack.blocks is None:
        mean = np.full((rows, columns), 1 / columns)
        return mean if rows != columns else (mean + np.eye(rows)) / 2
    # Each row of a block favours the columns at its place, so that the factors keep units apart.
    distances = np.subtract.outer(*((np.arange(size) + 0.5) / size for size in (rows, columns)))
    is_near = np.abs(distances) <= 0.5 / min(rows, columns)
    return 0.3 / columns + 0.7 * is_near / is_near.sum(1, keepdims=True)


def smooth_functions(
    basis: Basis, values: np.ndarray, row_weights: np.ndarray, count: int
) -> np.ndarray:
    """Coefficients (variables, count, basis size) of √p · cos(πkF), for each column of `values`.

    p is the column's smoothed marginal, and F its distribution function. With u = F(x), the
    integral of p cos(πjF) cos(πkF) is that of cos(πju) cos(πku), so the functions are orthogonal.
    """
    if isinstance(basis, Warped):  # whose nodes lie too unevenly for one bandwidth
        return smooth_functions(basis.unwarped, basis.levels(values), row_weights, count)
    nodes, weights = basis.quadrature()
    kept = min(count, basis.size)

    def at_nodes(column: np.ndarray) -> np.ndarray:
        is_known = np.isfinite(column)
        masses = _density(basis, nodes, column[is_known], row_weights[is_known]) * weights
        masses += PRIOR_ROWS * weights / weights.sum()
        return warped_cosines(masses, kept).T

    def in_basis(functions: np.ndarray) -> np.ndarray:
        """From values at the nodes, times the roots of their weights, to coefficients."""
        if is_one_hot(basis):
            return functions
        total = np.zeros(())
        for _, block in runs(np.arange(len(nodes)), max(1, _BLOCK_SIZE // basis.size)):
            dual = np.conj(basis.functions(nodes[block])) * np.sqrt(weights[block])[:, None]
            total = total + functions[..., block] @ dual
        return total

    blocks = runs(values.T, max(1, _BLOCK_SIZE // (kept * len(nodes))))
    coefficients = [in_basis(np.stack(list(map(at_nodes, columns)))) for _, columns in blocks]
    return np.pad(np.concatenate(coefficients), ((0, 0), (0, count - kept), (0, 0)))


def _density(
    basis: Basis, nodes: np.ndarray, values: np.ndarray, row_weights: np.ndarray
) -> np.ndarray:
    """At the nodes: rows per state, or a kernel estimate of the rows per unit of length."""
    if not isinstance(basis, Continuous):
        return np.bincount(values.astype(int), row_weights, len(nodes)).astype(float)
    counts, edges = np.histogram(values, _BINS, (nodes[0], nodes[-1]), weights=row_weights)
    bin_width = edges[1] - edges[0]
    spread = values.std() * len(values) ** -0.2 / 2 if len(values) else 0  # half Scott's rule
    # A peak narrower than the basis can draw would ring, and put zeros among the data.
    width = min(max(spread / bin_width, _BINS / basis.size / 4), _BINS)
    smooth = gaussian_filter1d(counts.astype(float), width) / bin_width
    return np.interp(nodes, edges[:-1] + bin_width / 2, smooth)


def cluster_weights(
    rows: np.ndarray, row_weights: np.ndarray, count: int, rng: Generator
) -> np.ndarray:
    """(count, rows): how much each row counts in each cluster of k-means.

    The columns are standardised, and distances use only the values that a row has. A cluster may
    end up with no rows but the small share that it has of all.
    """
    known = np.ma.masked_invalid(rows.astype(float))
    points = np.ma.filled((known - known.mean(0)) / known.std(0), np.nan).astype(np.float32)
    is_known = (~np.isnan(points)).astype(np.float32)
    points = np.nan_to_num(points)
    # Halfway to the mean, so that an outlier does not keep a cluster to itself.
    centres = points[rng.choice(len(points), count, replace=count > len(points))] / 2
    members = np.zeros((count, len(points)), np.float32)
    for _ in range(_CLUSTER_ROUNDS):
        # −‖x − c‖² over the known values, without the ‖x‖² that all centres share.
        closeness = 2 * points @ centres.T - is_known @ np.square(centres).T
        members = np.eye(count, dtype=np.float32)[:, closeness.argmax(1)]
        centres = members @ points / (members @ is_known + 1)
    return (members.astype(float) + OTHER_CLUSTERS / count) * row_weights


def markov_chain(
    basis: Basis, width: int, rows: np.ndarray, row_weights: np.ndarray, rng: Generator
) -> tuple[np.ndarray, np.ndarray]:
    """A tied chain's real start (width,) and matrices (basis size, width, width), without noise.

    The units are the commonest contexts. With Aₓ[c, c′] = √p(x | c) for the context c′ that x
    leads to, ‖vAₓ₁ ⋯ Aₓₙ‖² is the probability under that Markov model. Ordered or continuous
    symbols have no contexts, and start independent. NaN follows the end of each row.
    """
    is_known = ~np.isnan(rows)
    weights = np.broadcast_to(row_weights[:, None], rows.shape)[is_known]
    if not is_one_hot(basis):
        [[marginal]] = smooth_functions(basis, rows[is_known][:, None], weights, 1)
        return np.eye(width)[0], marginal[:, None, None] * np.eye(width)
    states = basis.size
    contexts = _commonest_contexts(rows, width, rng)
    following = np.zeros((width, states), int)  # spare units lead to the empty context
    for context, unit in contexts.items():
        for state in range(states):
            longer = (*context, state)
            while longer not in contexts:
                longer = longer[1:]
            following[unit, state] = contexts[longer]
    symbols = np.nan_to_num(rows).astype(int)
    units = np.zeros_like(symbols)
    for position in range(1, rows.shape[1]):
        units[:, position] = following[units[:, position - 1], symbols[:, position - 1]]
    pairs = (units * states + symbols)[is_known]
    counts = np.bincount(pairs, weights, width * states).reshape(width, states)
    marginal = counts.sum(0) + PRIOR_ROWS / states
    counts = counts + PRIOR_ROWS * marginal / marginal.sum()
    matrices = np.zeros((states, width, width))
    unit, state = np.indices(counts.shape)
    matrices[state, unit, following] = np.sqrt(counts / counts.sum(1, keepdims=True))
    return _in_unitary_gauge(matrices)


def _commonest_contexts(rows: np.ndarray, most: int, rng: Generator) -> dict[Context, int]:
    """Each one's unit. The empty context has unit 0, and every part of a context is one too."""
    counts: Counter[Context] = Counter()
    remaining = COUNTED_SYMBOLS
    for number in rng.permutation(len(rows)):
        row = rows[number][~np.isnan(rows[number])][:remaining].astype(int).tolist()
        for length in range(1, LONGEST_CONTEXT + 1):
            counts.update(zip(*(row[first:] for first in range(length)), strict=False))
        remaining -= len(row)
        if not remaining:
            break
    # Each further symbol of a context tells less about the next.
    ranked = sorted(counts, key=lambda context: -counts[context] / len(context))
    return {context: unit for unit, context in enumerate([(), *ranked[: most - 1]])}


def _in_unitary_gauge(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The start and the matrices of the same chain, begun at unit 0, with Σₓ AₓAₓᵀ = I.

    If R = Σₓ AₓRAₓᵀ and R = LLᵀ, then the matrices L⁻¹AₓL have that sum, and the start is vL.
    """
    fixed = np.eye(matrices.shape[1])
    for _ in range(_GAUGE_ROUNDS):
        fixed = (matrices @ fixed @ matrices.mT).sum(0)
    values, vectors = np.linalg.eigh(fixed)
    # The heaviest directions come first, where Gram-Schmidt changes them least.
    roots = np.sqrt(np.maximum(values[::-1], _LEAST_EIGENVALUE))
    vectors = vectors[:, ::-1]
    start = vectors[0] * roots
    return start / np.linalg.norm(start), (vectors / roots).T @ matrices @ (vectors * roots)


def noisy_transition(matrices: np.ndarray, dtype: np.dtype, rng: Generator) -> np.ndarray:
    """The matrices of `markov_chain` side by side, with noise, and with orthonormal rows again."""
    transition = np.hstack(list(matrices))
    noise = _noise(transition.shape, CHAIN_NOISE, np.result_type(dtype, float), rng)
    return orthonormalize((transition + noise)[None])[0]
