"""The jitted core of training: a gradient, an update, and several such steps in one dispatch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from squnitary import optim
from squnitary._compiler.parallel.devices import Devices
from squnitary._compiler.queries.loss import LossSums, loss_sums
from squnitary.models import watch
from squnitary.optim.adam import adam
from squnitary.training import defaults
from squnitary.training.batches import Batch

State = tuple[Any, optax.OptState]  # the unprojected model and its optimiser's state
StepRows = tuple[Batch | None, Batch | None]  # one step's complete and incomplete rows
Factory = Callable[[optax.Schedule], optax.GradientTransformation]

OPTIMIZERS: dict[str, Factory] = {
    "landing_pc": optim.landing_pc,
    "landing": optim.landing,
    "retraction": optim.retraction,
    "adam": adam,
}


@dataclass(frozen=True)
class Stepper:
    """The step of `fit` as one compiled program, for loops of your own.

        stepper = Stepper("landing_pc")
        state = stepper.begin(model)
        state, losses, skipped = stepper.run(state, Batch(x, counted), None, rates, len(x))

    Learning rates and the number of steps are arguments of the compiled program, so it serves
    every schedule, the end of an epoch, and later runs on the same circuit.

    Attributes:
        optimizer: a name that `fit` takes; a function from a schedule to an optimiser, such as
            `sq.landing`; or an optax transformation, which has its own learning rate.
        mesh, clip, loss: as in `fit`. With a loss, all rows are passed as the complete ones.
    """

    optimizer: str | Factory | optax.GradientTransformation
    mesh: Mesh | None = None
    clip: float | None = defaults.CLIP
    loss: Callable[[Any, Any], jax.Array] | None = None

    @property
    def devices(self) -> Devices:
        return Devices.of(self.mesh)

    def transformation(self, rate: Any = 0.0) -> optax.GradientTransformationExtraArgs:
        """The optimiser at one learning rate. Raises ValueError for an unknown name."""
        optimizer = self.optimizer
        if isinstance(optimizer, str):
            if optimizer not in OPTIMIZERS:
                names = ", ".join(OPTIMIZERS)
                raise ValueError(f"There is no optimiser named {optimizer!r}. Choose from {names}.")
            optimizer = OPTIMIZERS[optimizer]
        if callable(optimizer):
            optimizer = optimizer(lambda _: rate)
        return optax.with_extra_args_support(optimizer)

    def begin(self, model: Any) -> State:
        """A state that shares no memory with `model`, so that `run` may overwrite it."""
        return _begin(self, self.devices.put_model(model))

    def run(
        self, state: State, complete: Batch | None, incomplete: Batch | None, rates: Any, count: int
    ) -> tuple[State, jax.Array, jax.Array]:
        """Take the first `count` steps of the batches.

        Args:
            state: from `begin` or an earlier `run`. It is consumed.
            complete, incomplete: the rows without and with a NaN, or None for no such rows.
            rates: the learning rates, (steps,).

        Returns:
            The new state, and for each step the loss and the number of rows left out for having
            probability zero.
        """
        complete, incomplete = self.devices.put_rows((complete, incomplete))
        return run_steps(self, state, complete, incomplete, rates, count)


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
        state, losses, skipped = carry
        rows = jax.tree.map(lambda array: array[index], (complete, incomplete))
        state, sums = apply_update(
            stepper, state, [gradient(stepper, state[0], rows)], rows, rates[index]
        )
        losses = losses.at[index].set(sums.mean.astype(losses.dtype))
        return state, losses, skipped.at[index].set(sums.impossible)

    start = state, jnp.zeros_like(rates), jnp.zeros(rates.shape, jnp.int32)
    state, losses, skipped = jax.lax.fori_loop(0, count, step, start)
    return stepper.devices.constrain(state, state[0]), losses, skipped


def gradient(stepper: Stepper, model: Any, rows: StepRows) -> tuple[Any, LossSums]:
    """The gradient of some rows' mean loss, and their sums."""

    def mean(model: Any) -> tuple[jax.Array, LossSums]:
        sums = _sums(stepper, model, rows, stepper.clip)
        return sums.mean, sums

    grads, sums = jax.grad(mean, has_aux=True)(model)
    return stepper.devices.constrain(grads, model), sums


def apply_update(
    stepper: Stepper, state: State, parts: list[tuple[Any, LossSums]], rows: StepRows, rate: Any
) -> tuple[State, LossSums]:
    """One step, from what `gradient` gave for the parts of `rows`."""
    model, moments = state
    grads, sums = parts[0] if len(parts) == 1 else _combine(parts)
    # A line search takes these extra arguments, and other optimisers ignore them.
    extra = {
        "value": sums.mean,
        "grad": grads,
        "value_fn": lambda m: _sums(stepper, m, rows, None).mean,
    }
    with watch.decided(False):  # an optimiser may query the model too
        updates, moments = stepper.transformation(rate).update(grads, moments, model, **extra)
    return stepper.devices.constrain((optax.apply_updates(model, updates), moments), model), sums


@partial(jax.jit, static_argnums=0)
def _begin(stepper: Stepper, model: Any) -> State:
    state = model, stepper.transformation().init(model)
    # The explicit dtype makes weak types strong; they would otherwise cost a second compilation.
    state = jax.tree.map(lambda leaf: jnp.array(leaf, jnp.asarray(leaf).dtype), state)
    return stepper.devices.constrain(state, model)


@watch.decided(False)  # a step leaves no weight zero, and the scores of `fit` do watch
def _sums(stepper: Stepper, model: Any, rows: StepRows, clip: float | None) -> LossSums:
    complete, incomplete = rows
    if stepper.loss is not None and complete is not None:
        losses = stepper.devices.on_own_rows(stepper.loss, model, complete.x)
        return loss_sums(-losses, complete.counted)
    parts = []
    if complete is not None:
        clip = clip if model.unitary else None
        parts.append(loss_sums(model.log_prob(complete.x, clip=clip), complete.counted))
    if incomplete is not None:
        logs = stepper.devices.on_own_rows(type(model).log_marginal, model, incomplete.x)
        parts.append(loss_sums(logs, incomplete.counted))
    return _add(parts)


def _combine(parts: list[tuple[Any, LossSums]]) -> tuple[Any, LossSums]:
    """The gradient of the mean over all the parts' rows."""
    sums = _add([own for _, own in parts])
    weighted = [optax.tree.scale(own.possible * sums.row_weight, grads) for grads, own in parts]
    return _add(weighted), sums


def _add(trees: list[Any]) -> Any:
    return jax.tree.map(lambda first, *others: sum(others, first), *trees)
