"""The jitted core of training: several optimiser steps in one dispatch, updated in place."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from squnitary import optim
from squnitary.training import defaults
from squnitary.training.batches import Batch
from squnitary.training.devices import Devices

State = tuple[Any, optax.OptState]  # the unprojected model and its optimiser's state

OPTIMIZERS: dict[str, Callable[[optax.Schedule], optax.GradientTransformation]] = {
    "landing_pc": optim.landing_pc,
    "landing": optim.landing,
    "retraction": optim.retraction,
    "adam": lambda schedule: optax.chain(optim.conjugate(), optax.adam(schedule)),
}


@dataclass(frozen=True)
class Stepper:
    """An optimiser, by name or as an optax transformation, on the devices of a mesh.

        stepper = Stepper("landing_pc")
        state = stepper.begin(model)
        state, losses, skipped = stepper.run(state, Batch(x, counted), None, rates, len(x))

    Learning rates and the number of steps are arguments of the compiled program, so it serves
    every schedule, the end of an epoch, and later runs on the same circuit.
    """

    optimizer: str | optax.GradientTransformation
    mesh: Mesh | None = None
    clip: float | None = defaults.CLIP

    @property
    def devices(self) -> Devices:
        return Devices.of(self.mesh)

    def transformation(self, rate: Any = 0.0) -> optax.GradientTransformationExtraArgs:
        """The optimiser at one learning rate. A transformation of the user's has its own."""
        return optax.with_extra_args_support(optimizer_at(self.optimizer, rate))

    def begin(self, model: Any) -> State:
        """A state that shares no memory with `model`, so that `run` may overwrite it."""
        return _begin(self, self.devices.put_model(model))

    def run(
        self, state: State, complete: Batch | None, incomplete: Batch | None, rates: Any, count: int
    ) -> tuple[State, jax.Array, jax.Array]:
        """Take the first `count` steps of the batches, at the learning rates `rates`, (steps,).

        `incomplete` holds the rows that have a NaN. `state` is consumed. Returns the new state,
        and for each step the loss and the number of rows left out for having probability zero.
        """
        complete, incomplete = self.devices.put_rows((complete, incomplete))
        return run_steps(self, state, complete, incomplete, rates, count)


def optimizer_at(
    optimizer: str | optax.GradientTransformation, rate: Any
) -> optax.GradientTransformation:
    if not isinstance(optimizer, str):
        return optimizer
    if optimizer not in OPTIMIZERS:
        raise ValueError(
            f"There is no optimiser named {optimizer!r}. Choose from {', '.join(OPTIMIZERS)}."
        )
    return OPTIMIZERS[optimizer](lambda _: rate)


@partial(jax.jit, static_argnums=0)
def _begin(stepper: Stepper, model: Any) -> State:
    state = model, stepper.transformation().init(model)
    # The explicit dtype makes weak types strong; they would otherwise cost a second compilation.
    state = jax.tree.map(lambda leaf: jnp.array(leaf, jnp.asarray(leaf).dtype), state)
    return stepper.devices.constrain(state, model)


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def run_steps(
    stepper: Stepper,
    state: State,
    complete: Batch | None,
    incomplete: Batch | None,
    rates: jax.Array,
    count: int,
) -> tuple[State, jax.Array, jax.Array]:
    """The compiled function behind `Stepper.run`, for lowering and memory analysis."""

    def step(index: jax.Array, carry: Any) -> Any:
        (model, moments), losses, skipped = carry
        rows = jax.tree.map(lambda array: array[index], (complete, incomplete))
        loss_of = jax.value_and_grad(_loss, has_aux=True)
        (loss, zeros), grads = loss_of(model, *rows, stepper.clip if model.unitary else None)
        grads = stepper.devices.constrain(grads, model)
        updates, moments = stepper.transformation(rates[index]).update(
            grads, moments, model, value=loss, grad=grads, value_fn=lambda m: _loss(m, *rows)[0]
        )
        state = stepper.devices.constrain((optax.apply_updates(model, updates), moments), model)
        return state, losses.at[index].set(loss.astype(losses.dtype)), skipped.at[index].set(zeros)

    totals = jnp.zeros_like(rates), jnp.zeros(rates.shape, jnp.int32)
    state, losses, skipped = jax.lax.fori_loop(0, count, step, (state, *totals))
    return stepper.devices.constrain(state, state[0]), losses, skipped


def _loss(
    model: Any, complete: Batch | None, incomplete: Batch | None, clip: float | None = None
) -> tuple[Any, Any]:
    queries = (partial(model.log_prob, clip=clip), complete), (model.log_marginal, incomplete)
    return mean_loss([(query(batch.x), batch.counted) for query, batch in queries if batch])


def mean_loss(groups: list[tuple[jax.Array, jax.Array]]) -> tuple[Any, Any]:
    """From pairs of log p and `counted`: the mean −log p of possible rows, and how many others."""
    total, possible, impossible = 0.0, 0, 0
    for log_p, counted in groups:
        zero = counted & jnp.isneginf(log_p)
        kept = counted & ~zero
        total -= jnp.where(kept, log_p, 0).sum()
        possible += kept.sum(dtype=jnp.int32)
        impossible += zero.sum(dtype=jnp.int32)
    return total / jnp.maximum(possible, 1), impossible
