"""Training all circuits of a mixture in one stack, each on the rows of its own cluster.

That is the maximisation step of EM, so a row costs one circuit and not all of them.
"""

import math
from collections.abc import Sequence
from functools import cache

import jax
import numpy as np
import optax
from jax import Array

from squnitary.circuit import Circuit, Input
from squnitary.models import Mixture, Model
from squnitary.optim import landing_pc
from squnitary.tables.fitting.margins import fit_margins, orthonormal, with_total
from squnitary.tables.fitting.start import Clusters
from squnitary.training import Batch, Stepper

_STEP_ROWS = 400  # of the table, for each step that is taken by default
_STEPS = 24, 96  # the fewest and the most
_DISPATCH_STEPS = 8
_RATE = 0.04
_LARGEST_ENTRY = 10  # of a gradient. One very unlikely row would set the scale of all later steps
_START_ROWS = 5  # for each variable, that the start counts for beside a cluster's own
_STATE_ROWS = 2  # more for each state of an input, whose single bins would follow the noise
_LEAST_ROWS = 40  # a smaller cluster would hardly move

Weights = dict[int, np.ndarray]  # for each layer, with a leading axis of components


def train(
    circuit: Circuit,
    start: Weights,
    fits: Sequence[Clusters],
    states: np.ndarray,
    epochs: int | None,
    rng: np.random.Generator,
) -> Weights:
    """The weights after Landing steps, no longer exactly unitary.

    Args:
        circuit: That of every component.
        start: The weights of the clusters of one fit after another.
        fits: Those fits. Their `members` refer to the rows of `states`.
        states: (rows, variables), with NaN for a hole.
        epochs: The passes over the rows. None takes a few dozen steps.
        rng: Draws the batches.
    """
    rows_of = [np.nonzero(f.members == c)[1] for f in fits for c in range(len(f.sizes))]
    sizes = np.concatenate([fit.sizes for fit in fits])
    chosen = np.flatnonzero(
        (sizes >= (0 if epochs else _LEAST_ROWS)) & [len(r) > 0 for r in rows_of]
    )
    if not len(chosen):
        return start
    batch = 32 * int(np.clip(np.median(sizes[chosen]) // 32, 1, 16))
    steps = int(np.clip(len(states) // _STEP_ROWS, *_STEPS))
    if epochs:
        steps = math.ceil(epochs * sizes[chosen].mean() / batch)
    part = Mixture.from_layer_weights(
        circuit, {n: w[chosen] for n, w in start.items()}, dtype="float32"
    )
    result = descend(part, states, [rows_of[number] for number in chosen], batch, steps, rng)
    weights = {layer: weight.copy() for layer, weight in start.items()}
    for layer, weight in result.layer_weights().items():
        # A cluster of few rows has learned much noise, so it goes only part of the way.
        start_rows = _START_ROWS * states.shape[1]
        if isinstance(circuit.layers[layer], Input):
            start_rows += _STATE_ROWS * weight.shape[2]
        trust = (sizes / (sizes + start_rows))[chosen, None, None]
        weights[layer][chosen] += trust * (weight - start[layer][chosen])
    return weights


def part_way(
    circuit: Circuit, ends: Sequence[Weights], fraction: float, fits: Sequence[Clusters]
) -> Weights:
    """Unitary weights on the way between two `ends`, with the overall margins of the `fits`.

    The noise of the steps adds mass to every rare state. That hardly shows in the likelihood, but
    it would multiply the mean of a column with a long tail.
    """
    start, end = ends
    sizes = np.concatenate([fit.sizes for fit in fits])
    totals = [sizes @ np.concatenate(m) for m in zip(*(fit.margins for fit in fits), strict=True)]
    weights = {n: orthonormal(start[n] + fraction * (end[n] - start[n]))[0] for n in start}
    fit_margins(circuit, weights, lambda v, margins: with_total(margins, sizes, totals[v]))
    return weights


def descend(
    mixture: Mixture,
    states: np.ndarray,
    rows_of: Sequence[np.ndarray],
    batch: int,
    steps: int,
    rng: np.random.Generator,
) -> Mixture:
    """In each step, component c learns from `batch` rows that are drawn from `rows_of[c]`."""
    stepper = _stepper(bool(np.isnan(states).any()))
    state = stepper.begin(mixture.stacked)
    shape = _DISPATCH_STEPS, batch
    for first in range(0, steps, _DISPATCH_STEPS):
        numbers = first + np.arange(_DISPATCH_STEPS, dtype=np.float32)
        rates = _RATE * np.minimum((numbers + 1) / 4, 1) * (1 - numbers / steps)
        rows = np.stack([rng.choice(own, shape) for own in rows_of], axis=2)
        batches = Batch(states[rows], np.ones(shape, bool))
        state, _, _ = stepper.run(state, batches, None, rates, min(_DISPATCH_STEPS, steps - first))
    return Mixture.from_stacked(state[0])


@cache  # a new stepper would trace its step again
def _stepper(has_holes: bool) -> Stepper:
    return Stepper(_optimizer, loss=_loss_with_holes if has_holes else _loss)


def _optimizer(rate: optax.Schedule) -> optax.GradientTransformation:
    return optax.chain(optax.clip(_LARGEST_ENTRY), landing_pc(rate))


def _loss(stack: Model, rows: Array) -> Array:
    """(batch,), from (batch, components, variables)."""
    log_prob = jax.vmap(lambda model, x: model.assume_unitary().log_prob(x, clip=4), (0, 1))
    return -log_prob(stack, rows).sum(axis=0)


def _loss_with_holes(stack: Model, rows: Array) -> Array:
    log_marginal = jax.vmap(lambda model, x: model.assume_unitary().log_marginal(x), (0, 1))
    return -log_marginal(stack, rows).sum(axis=0)
