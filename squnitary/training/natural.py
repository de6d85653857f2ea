"""The natural gradient of a unitary circuit, with L-BFGS on top, for a loss without noise.

A change δW of one layer moves ψ by the squared length tr(δW† ρ δW), where ρ is the layer's reduced
density matrix, and the moves of different layers are orthogonal (Hauru, Van Damme and Haegeman,
2021). Dividing the gradient by ρ lets a rarely used unit learn as fast as a common one. That is the
first guess at the inverse Hessian, which the last few steps then correct.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from squnitary._compiler.lower.layout import layout_of
from squnitary._compiler.lower.nodes import fuse
from squnitary._jax import factorised
from squnitary._planar import matmul
from squnitary.models.protocol import PyTree, is_model
from squnitary.training.history import History

MEMORY = 12  # steps
LONGEST_STEP = 0.5  # in the length of ψ, which is 1
# The damping ε is added to ρ. Its root is also the step when nothing is known of the curvature.
FIRST_DAMPING = 1e-2
DAMPING = 0.03  # times the squared length of recent steps
DAMPING_DECAY = 0.9
SUFFICIENT_DECREASE = 1e-4  # of what the slope promises
MOST_TRIALS = 6  # in one line search, each a quarter as long as the last
# A run has converged when so many steps gain less than this part of the loss, and of all its fall.
LAST_STEPS = 20
LEAST_GAIN = 1e-10

Vector = list[Array]  # an array for each leaf of the model


class NaturalState(NamedTuple):
    """All but the damping are shaped like the model, so that a checkpoint stores them by layer."""

    steps: PyTree  # with an axis 1 of ages, the newest first. Zeros are unused
    changes: PyTree  # of the gradient, likewise
    last_step: PyTree
    last_gradient: PyTree
    damping: Array


def natural(_: optax.Schedule) -> optax.GradientTransformationExtraArgs:
    """It searches along a line, so it has no learning rate, and `update` needs the loss itself."""

    def init(params: PyTree) -> NaturalState:
        zeros = jax.tree.map(jnp.zeros_like, params)
        damping = jnp.asarray(FIRST_DAMPING, jnp.finfo(params.dtype).dtype)
        by_age = jax.tree.map(lambda leaf: jnp.repeat(leaf[:, None], MEMORY, 1), zeros)
        return NaturalState(by_age, by_age, zeros, zeros, damping)

    return optax.GradientTransformationExtraArgs(init, _update)  # pyright: ignore


def suits_natural(model: PyTree) -> bool:
    """Whether all its arrays are unitary weights of circuits, which have density matrices."""
    return is_model(model) and bool(model._groups()) and all(model.unitary_leaves())


def has_converged(history: History, dtype: jnp.dtype) -> bool:
    """Whether more steps would gain next to nothing."""
    last = history.epochs[-1].steps
    earlier = [epoch.train.nats for epoch in history.epochs if epoch.steps <= last - LAST_STEPS]
    if not earlier:
        return False
    lowest = history.best.train.nats
    scale = min(abs(lowest), earlier[0] - lowest)
    return min(earlier) - lowest <= max(LEAST_GAIN, float(jnp.finfo(dtype).eps)) * scale


def _update(
    grads: PyTree,
    state: NaturalState,
    params: PyTree,
    *,
    value: Array,
    value_fn: Callable,
    **_: Any,
) -> tuple[PyTree, NaturalState]:
    weights, structure = jax.tree.flatten(params)

    def in_sectors(vector: Vector) -> Vector:
        """Eigenvectors mix the sectors of a charge by their rounding, which 1 / ρ magnifies."""
        return jax.tree.leaves(structure.unflatten(vector)._within_sectors())

    metric = _Metric(params, state.damping)
    gradient = metric.tangent([leaf.conj() for leaf in jax.tree.leaves(grads)])
    steps, changes = _remember(state, metric, gradient)
    direction = _times_inverse_hessian(gradient, steps, changes, metric)
    length = jnp.sqrt(metric.squared_length(direction))
    has_memory = _inner(_at(0, steps), _at(0, changes)) > 0
    wanted = jnp.where(has_memory, jnp.minimum(length, LONGEST_STEP), jnp.sqrt(state.damping))
    direction = _scaled(-wanted / jnp.where(length > 0, length, 1), direction)
    direction = in_sectors(direction)

    def trial(fraction: Array) -> tuple[Vector, Array]:
        moved = in_sectors(list(map(_retract, _plus(weights, fraction, direction))))
        return moved, value_fn(structure.unflatten(moved))

    fraction, moved = _search(trial, weights, value, _inner(gradient, direction))
    has_moved = fraction > 0
    updates = [jnp.where(has_moved, change, 0) for change in _plus(moved, -1, weights)]
    # A search that fails forgets its past, and the next begins with a shorter step.
    squared_step = jnp.where(has_moved, DAMPING * jnp.square(fraction * wanted), 0)
    damping = DAMPING_DECAY * state.damping + (1 - DAMPING_DECAY) * squared_step
    damping = jnp.clip(damping, 10 * jnp.finfo(damping.dtype).eps, FIRST_DAMPING)

    vectors = _scaled(has_moved, steps), changes, _scaled(fraction, direction), gradient
    by_age, changes, last_step, gradient = map(structure.unflatten, vectors)
    return structure.unflatten(updates), NaturalState(by_age, changes, last_step, gradient, damping)


class _Metric:
    """The tangent space at the model's weights, with the length that ψ gives it."""

    def __init__(self, model: PyTree, damping: Array) -> None:
        self._weights = jax.tree.leaves(model)
        self._rotates = _rotations_matter(model)
        self._damping = damping
        # Z is Σ tr(W† ρ W) in each layer's W, so its gradient holds ρ with no pass of its own.
        slopes = jax.tree.leaves(jax.grad(type(model).log_norm)(model))
        self._spectra = [
            factorised(jnp.linalg.eigh, matmul(slope.conj(), _dagger(weight)) / 2)
            for slope, weight in zip(slopes, self._weights, strict=True)
        ]

    def tangent(self, vector: Vector) -> Vector:
        return self._map(vector, lambda values: 1, lambda values: 1)

    def solve(self, vector: Vector) -> Vector:
        """The tangent part, divided by ρ + ε."""

        def inverse(values: Array) -> Array:
            return 1 / (jnp.maximum(values, 0) + self._damping)

        return self._map(vector, inverse, inverse)

    def squared_length(self, vector: Vector) -> Array:
        """Of the change in ψ."""
        total: Any = 0
        for change, (values, basis) in zip(vector, self._spectra, strict=True):
            squares = jnp.square(jnp.abs(matmul(_dagger(basis), change))).sum(-1)
            total += (squares * jnp.maximum(values, 0)).sum()
        return total

    def _map(self, vector: Vector, across: Callable, within: Callable) -> Vector:
        """Scale the parts across W's rows and within their span, by functions of ρ's spectrum."""
        results = []
        parts = zip(vector, self._weights, self._spectra, self._rotates, strict=True)
        for change, weight, (values, basis), rotates in parts:
            overlap = matmul(change, _dagger(weight))
            factor = matmul(basis * across(values[..., None, :]), _dagger(basis))
            mix = -matmul(factor, overlap)
            if rotates:
                skew = matmul(matmul(_dagger(basis), overlap - _dagger(overlap)), basis) / 2
                skew *= within((values[..., None, :] + values[..., :, None]) / 2)
                mix += matmul(matmul(basis, skew), _dagger(basis))
            results.append(matmul(factor, change) + matmul(mix, weight))
        return results


def _rotations_matter(model: PyTree) -> list[bool]:
    """For each leaf, whether a rotation of a layer's units does what no other layer can.

    A dense parent that gives the layer an axis of its own can do the same, so in a tree of those
    only the root's phase is left.
    """
    flags = []
    for circuit, _ in model._groups():
        is_plain = not circuit.blocks and not any(
            len(node.terms) > 1 or any(term.kind.joins_operands for term in node.terms)
            for node in fuse(circuit)
        )
        flags += [not is_plain or stack.shape[1] == 1 for stack in layout_of(circuit).stacks]
    return flags + [True] * (len(jax.tree.leaves(model)) - len(flags))  # a mixture's amplitudes


def _remember(state: NaturalState, metric: _Metric, gradient: Vector) -> tuple[Vector, Vector]:
    """The steps and changes, by age, with the last pair unless its curvature is wrong."""
    step = metric.tangent(jax.tree.leaves(state.last_step))
    before = metric.tangent(jax.tree.leaves(state.last_gradient))
    change = [new - old for new, old in zip(gradient, before, strict=True)]
    is_convex = _inner(step, change) > 0

    def with_newest(newest: Vector, by_age: PyTree) -> Vector:
        return [
            jnp.where(is_convex, jnp.concatenate([new[:, None], old[:, :-1]], 1), old)
            for new, old in zip(newest, jax.tree.leaves(by_age), strict=True)
        ]

    return with_newest(step, state.steps), with_newest(change, state.changes)


def _times_inverse_hessian(
    gradient: Vector, steps: Vector, changes: Vector, metric: _Metric
) -> Vector:
    """The two loops of L-BFGS (Nocedal, 1980), with the metric as the first inverse Hessian."""

    def ratio(numerator: Array, denominator: Array, otherwise: float) -> Array:
        is_known = denominator > 0
        return jnp.where(is_known, numerator / jnp.where(is_known, denominator, 1), otherwise)

    def backwards(vector: Vector, age: Array) -> tuple[Vector, Array]:
        step = _at(age, steps)
        change = _at(age, changes)
        alpha = ratio(_inner(step, vector), _inner(step, change), 0)
        return _plus(vector, -alpha, change), alpha

    def forwards(vector: Vector, age: Array) -> tuple[Vector, None]:
        step = _at(age, steps)
        change = _at(age, changes)
        beta = ratio(_inner(change, vector), _inner(step, change), 0)
        return _plus(vector, alphas[age] - beta, step), None

    vector, alphas = jax.lax.scan(backwards, gradient, jnp.arange(MEMORY))
    step = _at(0, steps)
    change = _at(0, changes)
    scale = ratio(_inner(step, change), _inner(change, metric.solve(change)), 1)
    vector = _scaled(scale, metric.solve(vector))
    vector, _ = jax.lax.scan(forwards, vector, jnp.arange(MEMORY), reverse=True)
    return metric.tangent(vector)


def _search(trial: Callable, weights: Vector, value: Array, slope: Array) -> tuple[Array, Vector]:
    """The first of 1, 1/4, 1/16, … at which the loss has fallen enough (Armijo's rule), or 0.

    `trial` gives the weights and the loss at a fraction of the step. Its last weights are returned.
    """

    def is_unfinished(state: tuple[Array, Array, Vector]) -> Array:
        trials, is_enough, _ = state
        return ~is_enough & (trials < MOST_TRIALS)

    def next_trial(state: tuple[Array, Array, Vector]) -> tuple[Array, Array, Vector]:
        fraction = 0.25 ** state[0]
        moved, loss = trial(fraction)
        return state[0] + 1, loss <= value + SUFFICIENT_DECREASE * fraction * slope, moved

    start = jnp.zeros_like(slope), jnp.array(False), weights
    trials, is_enough, moved = jax.lax.while_loop(is_unfinished, next_trial, start)
    return jnp.where(is_enough & (slope < 0), 0.25 ** (trials - 1), 0), moved


def _retract(stack: Array) -> Array:
    """The polar factor (XX†)^(−1/2) X, which `project` would give in two to six times as long.

    A step moves rarely used units far, and that routine's iteration then takes many rounds. After a
    tangent step XX† is at least I, so its eigenvectors lose no precision.
    """
    values, basis = factorised(jnp.linalg.eigh, matmul(stack, _dagger(stack)))
    return matmul(matmul(basis * jax.lax.rsqrt(values)[..., None, :], _dagger(basis)), stack)


def _at(age: int | Array, by_age: Vector) -> Vector:
    return [leaf[:, age] for leaf in by_age]


def _dagger(matrices: Array) -> Array:
    return matrices.conj().mT


def _inner(a: Vector, b: Vector) -> Array:
    return jnp.stack([(x.conj() * y).real.sum() for x, y in zip(a, b, strict=True)]).sum()


def _scaled(factor: Array, vector: Vector) -> Vector:
    return [factor * leaf for leaf in vector]


def _plus(vector: Vector, factor: Array | int, other: Vector) -> Vector:
    return [leaf + factor * extra for leaf, extra in zip(vector, other, strict=True)]
