"""A local maximum of p over the missing variables, by coordinate ascent.

One sweep up and one down give p as a function of each variable alone, and so each variable's best
value. A round tries the changes that gain most, all at once. If they spoil each other, the next
round tries half as many, and a single change always gains.

That suits any model and any device. For one tree over discrete variables a CPU has a kernel, which
changes one variable after another within a single walk, and so needs far fewer passes.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from squnitary import _planar
from squnitary._compiler import backend, inputs
from squnitary._compiler.blocks import by_blocks
from squnitary._compiler.evidence import Evidence, Given, features
from squnitary._compiler.lower.nodes import is_one_hot
from squnitary._compiler.native import sweeps
from squnitary._compiler.native.plan import has_kernels
from squnitary._compiler.native.sweeps import Goal, Options
from squnitary._compiler.numbers import log_mass, log_square, log_sum
from squnitary._compiler.primitive import Operation
from squnitary._compiler.program import BackEnd, Slopes
from squnitary._compiler.queries.components import Components, Group
from squnitary._compiler.queries.likelihood import relative_log_norm
from squnitary._jax import Tree, varying_like
from squnitary.bases import Basis, Categorical, Continuous, Cosine
from squnitary.circuit.properties import witnesses

# Gains in nats below these are rounding.
_NEGLIGIBLE = {"float32": 1e-4, "float64": 1e-9}
_BLOCK_SIZE = 1 << 22  # slopes of the input units, over all components
_BLOCK_ROWS = 32, 1024  # the fewest and the most. A block climbs until its last row is done
_PEAKS = 3  # of a density on its grid, which are then refined; the grid may misjudge their order
_ZOOM_POINTS = 9  # so each zoom narrows the search four times
_ZOOMS = {"float32": 4, "float64": 8}

Pair = tuple[Array, Array]
Stacks = tuple[inputs.InputStack, ...]  # one for each group
LogDensity = Callable[[Array | None], Array]  # (rows or 1, points), or None for every state


class _Point(NamedTuple):
    """Where each row's climb stands."""

    x: Array  # (variables, rows)
    log_mass: Array  # (rows,)
    best: Array  # (variables, rows): each variable's best value, with the others as they are
    gain: Array  # (variables, rows): what that change would add to the logarithm


@jax.jit
def ascend(components: Components, rows: tuple[Array, Array, Array | None]) -> Pair:
    """From complete rows and a mask of what may change: the rows climbed, and their log mass.

    The third array is None, or logits (rows, variables, most states) that add to the logarithm.

    Only the components' Z depend on whether they are unitary. This has no branch for drift,
    so programs that may have drifted must come as free ones.
    """
    components, (start, is_free, logits) = jax.lax.stop_gradient((components, rows))
    by_state = None if logits is None else jnp.moveaxis(logits, 0, 2).astype(components.real_dtype)
    x, logs = _Ascent()(components, start.astype(components.real_dtype).T, is_free.T, by_state)
    return jnp.where(is_free, x, start), logs


@dataclass(frozen=True)
class _Ascent(Operation):
    """Of the components, and the start, the mask and the logits with their rows last."""

    def shapes(self, _: Components, start: Array, *__: Tree) -> list[ShapeDtypeStruct]:
        return [
            ShapeDtypeStruct(shape, start.dtype) for shape in (start.shape[::-1], start.shape[1:])
        ]

    def portable(self, back_end: BackEnd, components: Components, *by_row: Tree) -> Pair:
        stacks = [
            stack for circuit in components.circuits for stack in inputs.input_stacks(circuit)
        ]
        size = components.count * sum(len(stack.variables) * sum(stack.widths) for stack in stacks)
        block = int(np.clip(1 << (_BLOCK_SIZE // size).bit_length(), *_BLOCK_ROWS))
        return by_blocks(lambda part: _ascend(components, *part), block, by_row)

    def can_be_native(self, components: Components, *_: Tree) -> bool:
        [circuit, *__] = components.circuits
        is_tree = max(map(len, circuit.input_layers)) == 1 and not witnesses(circuit)
        is_plain = {type(basis) for basis in circuit.bases} <= {Categorical, Cosine}
        return (
            components.log_shares.shape[-1] == 1 and is_tree and is_plain and has_kernels(circuit)
        )

    def native(self, instances: int, components: Components, start: Array, *others: Tree) -> Pair:
        arguments = components.groups[0].program, Given(Evidence(start)), *others
        value, exponent, _, x = sweeps.climb(Options(Goal.CLIMB, instances), *arguments)
        return x.mT, log_square(value, exponent) + _sum_of(others[1], x)


def _sum_of(logits: Array | None, x: Array) -> Array | int:
    """(…, rows), of logits (…, variables, states, rows) at the values x (…, variables, rows)."""
    if logits is None:
        return 0
    return jnp.take_along_axis(logits, x[..., None, :].astype(int), -2, mode="clip").sum((-3, -2))


def _ascend(components: Components, start: Array, is_free: Array, logits: Array | None) -> Pair:
    variables, rows = start.shape
    negligible = _NEGLIGIBLE[start.dtype.name]
    is_free &= ~jnp.isnan(start).any(0)  # a bad or impossible row has no start
    most_rounds = 1000 + 20 * variables  # only against a cycle of rounding errors
    log_norm = partial(relative_log_norm, components)
    # log (π / Z), for each group
    logs = [(components.log_probabilities(g) - g.map(log_norm))[:, None] for g in components.groups]

    def gains(point: _Point) -> Array:
        return jnp.where(is_free & (point.gain > negligible), point.gain, 0)

    def is_unfinished(state: tuple[Array, _Point, Array]) -> Array:
        number, point, _ = state
        return (number == 0) | ((gains(point) > 0).any() & (number < most_rounds))

    def next_round(state: tuple[Array, _Point, Array]) -> tuple[Array, _Point, Array]:
        number, point, most_changes = state
        ranks = jnp.argsort(jnp.argsort(-gains(point), axis=0), axis=0)
        changes = (gains(point) > 0) & (ranks < most_changes)
        count = changes.sum(0, dtype=jnp.int32)
        x = jnp.where(changes, point.best, point.x)
        proposal = _evaluate(components, logs, x, is_free.any(1), logits)
        # A single change is trusted, since its gain is known more exactly than the total.
        is_accepted = (count <= 1) | (proposal.log_mass > point.log_mass)
        point = jax.tree.map(lambda new, old: jnp.where(is_accepted, new, old), proposal, point)
        most_changes = jnp.where(is_accepted, 2 * most_changes.clip(max=variables), count // 2)
        return number + 1, point, most_changes

    # The first round changes nothing and evaluates the start, so that is compiled only once.
    unevaluated = _Point(start, jnp.zeros(rows, start.dtype), start, jnp.zeros_like(start))
    state = jnp.int32(0), unevaluated, jnp.full(rows, variables, jnp.int32)
    _, point, _ = jax.lax.while_loop(is_unfinished, next_round, varying_like(state, start))
    return point.x.T, point.log_mass


def _evaluate(
    components: Components, logs: list[Array], x: Array, is_free: Array, logits: Array | None
) -> _Point:
    """`is_free` (variables,) says which may change in any row."""
    groups = components.groups
    slopes = [g.map(lambda program: backend.slopes(program, Given(Evidence(x)))) for g in groups]

    def improve(stacks: Stacks, places: Array) -> Pair:
        parts = map(_coefficients, groups, slopes, logs, stacks, places[1:])
        basis = stacks[0].basis
        log_density = partial(_log_density, basis, *map(jnp.concatenate, zip(*parts, strict=True)))
        added = 0 if logits is None else logits[places[0], : len(basis.quadrature()[0])].T
        return _best_value(basis, lambda at: log_density(at) + added, x[places[0]])

    def improve_if_free(stacks: Stacks, places: Array) -> Pair:
        own = x[places[0]]
        if_free = partial(improve, stacks, places)
        return jax.lax.cond(is_free[places[0]], if_free, lambda: (own, jnp.zeros_like(own)))

    best = x
    gain = jnp.zeros_like(x)
    for stacks, places in _variables_by_stacks(components).items():
        values, gains = jax.lax.map(partial(improve_if_free, stacks), places)
        best = best.at[places[:, 0]].set(values)
        gain = gain.at[places[:, 0]].set(gains)
    terms = [log + log_square(s.value, s.exponent) for log, s in zip(logs, slopes, strict=True)]
    return _Point(x, log_sum(jnp.concatenate(terms)) + _sum_of(logits, x), best, gain)


def _coefficients(
    group: Group, root: Slopes, log_shares: Array, stack: inputs.InputStack, member: Array
) -> Pair:
    """c (components, size, rows) and log s (components, rows), with p = Σ s |cᵀφ|²."""
    weight, row_exponents = inputs.unit_rows(group.stacked().stacks[stack.number][:, member])
    units = sum(stack.widths)
    first = stack.first_unit + member * units
    slopes = jax.lax.dynamic_slice_in_dim(root.slopes, first, units, 2)
    exponents = jax.lax.dynamic_slice_in_dim(root.exponents, first, units, 2)
    factors, exponent = inputs.on_one_scale(jnp.abs(slopes), exponents + row_exponents[:, None])
    coefficients = _planar.einsum("cbk,ckm->cmb", slopes * factors, weight)
    return coefficients, log_shares + log_mass(jnp.ones_like(factors[..., 0]), exponent)


def _variables_by_stacks(components: Components) -> dict[Stacks, np.ndarray]:
    """For the variables that share a stack in every group: each one, and then its members."""
    by_group = [inputs.input_places(circuit) for circuit in components.circuits]
    tables = defaultdict(list)
    for variable in range(components.circuits[0].num_variables):
        stacks, members = zip(*(places[variable] for places in by_group), strict=True)
        tables[stacks].append((variable, *members))
    return {stacks: np.array(table, np.int32) for stacks, table in tables.items()}


def _log_density(basis: Basis, coefficients: Array, log_scales: Array, at: Array | None) -> Array:
    """(rows, points), up to a constant in each row."""
    amplitudes, exponent = coefficients.mT, 0
    if at is not None:
        functions, exponent = features(basis, at)
        functions = functions.astype(coefficients.dtype)
        amplitudes = _planar.einsum("cmb,bgm->cbg", coefficients, functions)
    # Relative to the largest scale, so that a small gain is not lost beside a large logarithm.
    return log_sum(log_square(amplitudes, exponent) + (log_scales - log_scales.max(0))[:, :, None])


def _best_value(basis: Basis, log_density: LogDensity, current: Array) -> Pair:
    """For each row, the value of the highest density, and its gain over the current one."""
    if isinstance(basis, Continuous):
        points, logs = _refined_peaks(basis, log_density, current.dtype)
        now = log_density(current[:, None])
    else:
        points = jnp.asarray(basis.quadrature()[0], current.dtype)[None]
        logs = log_density(None if is_one_hot(basis) else points)
        now = jnp.take_along_axis(logs, current.astype(jnp.int32)[:, None], 1, mode="clip")
    return _highest(points, logs)[:, 0], logs.max(1) - now[:, 0]


def _refined_peaks(basis: Continuous, log_density: LogDensity, dtype: np.dtype) -> Pair:
    """(rows, points) near the highest local maxima, and their log densities."""
    grid = jnp.asarray(np.union1d(basis.quadrature()[0], basis.edges()), dtype)
    logs = log_density(grid[None])
    neighbours = jnp.pad(logs, ((0, 0), (1, 1)), constant_values=-jnp.inf)
    is_peak = (logs >= neighbours[:, :-2]) & (logs >= neighbours[:, 2:])
    _, peaks = jax.lax.top_k(jnp.where(is_peak, logs, -jnp.inf), _PEAKS)
    fractions = jnp.linspace(0, 1, _ZOOM_POINTS, dtype=dtype)

    def zoom(interval: Pair, _: None) -> tuple[Pair, Pair]:
        low, high = interval
        points = jnp.minimum(low[..., None] + (high - low)[..., None] * fractions, high[..., None])
        logs = log_density(points.reshape(len(points), -1)).reshape(points.shape)
        centre = _highest(points, logs)[..., 0]
        spacing = (high - low) / (_ZOOM_POINTS - 1)
        narrower = jnp.maximum(centre - spacing, low), jnp.minimum(centre + spacing, high)
        return narrower, (centre, logs.max(-1))

    interval = grid[jnp.maximum(peaks - 1, 0)], grid[jnp.minimum(peaks + 1, len(grid) - 1)]
    _, (centres, logs) = jax.lax.scan(zoom, interval, length=_ZOOMS[jnp.dtype(dtype).name])
    return centres[-1], logs[-1]


def _highest(points: Array, logs: Array) -> Array:
    """The point with the largest logarithm along the last axis, which stays with length 1."""
    index = logs.argmax(-1, keepdims=True)
    return jnp.take_along_axis(jnp.broadcast_to(points, logs.shape), index, -1)
