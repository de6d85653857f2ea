"""The jitted core of training: a gradient, an update, and several such steps in one dispatch."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, P
from jax.sharding import Mesh
from jax.typing import ArrayLike

from squnitary._compiler.devices import Devices
from squnitary.models.protocol import PyTree
from squnitary.optim.matrixwise import MatrixwiseState
from squnitary.training.feeds import Batches
from squnitary.training.objectives import Likelihood, Objective, UserLoss
from squnitary.training.optimizers import Optimizer, at_rate, descending
from squnitary.training.rows import Batch
from squnitary.training.settings import CLIP
from squnitary.training.tracing import Operations, compiled, one_step

State = tuple[PyTree, optax.OptState]  # the unprojected model and its optimiser's state
Results = tuple[State, Array, Array]  # with each step's loss, and its number of impossible rows


@dataclass(frozen=True)
class Stepper:
    """The step of `fit` as one compiled program, for loops of your own.

    It corrects the optimiser as `fit` does: a gradient is conjugated if need be, unitary weights
    stay so, and other arrays get Adam beside a named optimiser. Learning rates and the number of
    steps are arguments of the compiled program, so it serves every schedule, the end of an epoch,
    and later runs on the same circuit.

    Attributes:
        optimizer: a name that `fit` takes; a function from a schedule to an optimiser, such as
            `sq.landing`; or an optax transformation, which has its own learning rate.
        mesh, clip, loss: as in `fit`. With a loss, pass all rows as the complete ones. Each
            stepper traces its loss anew, when it first runs.

    Example:
        >>> stepper = Stepper("landing_pc")
        >>> state = stepper.begin(model)
        >>> state, losses, skipped = stepper.run(state, Batch(x, counted), None, rates, len(x))
        >>> model = state[0].project()
    """

    optimizer: Optimizer
    mesh: Mesh | None = None
    clip: float | None = CLIP
    loss: Callable[[Any, Any], Array] | Objective | None = None

    @property
    def devices(self) -> Devices:
        """Where the model and the rows are placed."""
        return Devices.of(self.mesh)

    def transformation(self, rate: Any = 0.0) -> optax.GradientTransformationExtraArgs:
        """The optimiser as it was given, at one learning rate. An unknown name is a ValueError."""
        return at_rate(self.optimizer, rate)

    def begin(self, model: PyTree) -> State:
        """A state that shares no memory with `model`, so that `run` may overwrite it.

        Args:
            model: a model, or a pytree whose leaves are all floating-point arrays.

        Raises:
            ValueError: for an optimiser that cannot be made to descend.
        """
        program = compiled(_begin, self._descending(model), self.devices)
        return program(self.devices.put_model(model))

    def run(
        self,
        state: State,
        complete: Batch | None,
        incomplete: Batch | None,
        rates: ArrayLike,
        count: int,
    ) -> Results:
        """Take the first `count` steps of the batches.

        Args:
            state: from `begin` or an earlier `run`. It is consumed.
            complete, incomplete: the rows without and with a NaN, or None for no such rows.
            rates: the learning rates, (steps,).

        Returns:
            The new state, and for each step the loss and the number of rows left out for having
            probability zero, both (steps,).
        """
        return self._run(state, self.devices.put_rows((complete, incomplete)), rates, count)

    def _run(self, state: State, batches: Batches, rates: ArrayLike, count: int) -> Results:
        devices = self.devices
        rows = one_step(batches)
        # Of the named optimisers none that searches along a line minimises the likelihood.
        exact = self._objective if isinstance(self.optimizer, str) else self._objective.exact
        traced = [
            objective.traces.of(objective.mean_loss, (devices,), state[0], rows)
            for objective in (self._objective, exact)
        ]
        operations, constants = zip(*traced, strict=True)
        program = compiled(_run_steps, self._descending(state[0]), devices, operations, donate=1)
        return program(constants, state, batches, rates, count)

    def _descending(self, model: PyTree) -> Optimizer:
        """The corrected optimiser, which is worked out once for each kind of model."""
        leaves, structure = jax.tree.flatten(model)
        key = structure, tuple(map(jnp.iscomplexobj, leaves))
        if key not in self._corrected:
            self._corrected[key] = descending(self.optimizer, model)
        return self._corrected[key]

    @cached_property
    def _corrected(self) -> dict[Hashable, Optimizer]:
        return {}

    @cached_property
    def _objective(self) -> Objective:
        """`fit` passes its own. Any other has no model, since every call brings the whole one."""
        if isinstance(self.loss, Objective):
            return self.loss
        return UserLoss(None, self.loss) if self.loss else Likelihood(None, self.clip)


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def run_steps(stepper: Stepper, state: State, *arguments: Any) -> Results:
    """`Stepper.run` for a named optimiser, as a function that can be lowered and analysed."""
    complete, incomplete, rates, count = arguments
    # A copy of the stepper, since it keeps the values of this trace.
    return replace(stepper)._run(state, (complete, incomplete), rates, count)


def _begin(optimizer: Optimizer, devices: Devices, model: PyTree) -> State:
    state = model, at_rate(optimizer, 0.0).init(model)
    # The explicit dtype makes weak types strong; they would otherwise cost a second compilation.
    state = jax.tree.map(lambda leaf: jnp.array(leaf, jnp.asarray(leaf).dtype), state)
    return devices.constrain(state, model)


def _run_steps(
    optimizer: Optimizer,
    devices: Devices,
    operations: tuple[Operations, Operations],
    constants: tuple[list[Array], list[Array]],
    state: State,
    batches: Batches,
    rates: Array,
    count: int,
) -> Results:
    """`operations` are those of `Objective.mean_loss`: as it is trained, and with no clipping."""
    mean_loss, exact_loss = map(partial, operations, constants)

    def step(index: Array, carry: Results) -> Results:
        """What a user would write: a gradient, the optimiser's update, and their sum."""
        (model, moments), losses, skipped = carry
        rows = jax.tree.map(lambda array: array[index], batches)
        (loss, impossible), grads = jax.value_and_grad(mean_loss, has_aux=True)(model, rows)
        grads = devices.constrain(grads, model)

        def update(grads: PyTree, moments: Any, model: PyTree, rate: Array, **search: Any) -> Any:
            return at_rate(optimizer, rate).update(grads, moments, model, **search)

        if devices.mesh is not None and isinstance(moments, MatrixwiseState):
            update = _by_folds(update, devices, model, moments)
        else:
            # A line search takes these extra arguments, and other optimisers ignore them.
            search = {"value": loss, "grad": grads, "value_fn": lambda m: exact_loss(m, rows)[0]}
            update = partial(update, **search)
        updates, moments = update(grads, moments, model, rates[index])
        state = devices.constrain((optax.apply_updates(model, updates), moments), model)
        losses = losses.at[index].set(loss.astype(losses.dtype))
        return state, losses, skipped.at[index].set(impossible)

    start = state, jnp.zeros_like(rates), jnp.zeros(rates.shape, jnp.int32)
    state, losses, skipped = jax.lax.fori_loop(0, count, step, start)
    return devices.constrain(state, state[0]), losses, skipped


def _by_folds(update: Callable, devices: Devices, model: PyTree, moments: MatrixwiseState) -> Any:
    """An update that treats each matrix alone, run by the device that holds the matrix.

    It may be a foreign call, for which XLA would gather every stack on every device. And only a
    device that knows its own share can update it in parts, which halves the peak memory.
    """
    weights = devices.specs(model, model)
    states = MatrixwiseState(list(map(devices.specs, moments.by_leaf, jax.tree.leaves(model))))
    specs = {"in_specs": (weights, states, weights, P()), "out_specs": (weights, states)}
    return jax.shard_map(update, mesh=devices.mesh, check_vma=False, **specs)
