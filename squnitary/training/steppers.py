"""Three ways to spread the steps of a `Stepper` over cores or devices. All take the same steps.

Each has `begin` and `run` as `Stepper` does, on a state of its own, which `whole` and `resume`
turn into `Stepper`'s and back.
"""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optax

from squnitary._compiler.emit.normalised import Normalised
from squnitary._compiler.emit.vectors import Vectors
from squnitary._compiler.lower import division
from squnitary._compiler.lower.division import Division
from squnitary._compiler.parallel import cores, shares
from squnitary._compiler.parallel.devices import fetch
from squnitary._compiler.parallel.forest_mesh import ForestMesh
from squnitary._compiler.parallel.forest_threads import ForestThreads
from squnitary._compiler.parallel.forests import Setup
from squnitary._compiler.parallel.rows import MIN_ROWS
from squnitary.models import Model
from squnitary.optim.matrixwise import Matrixwise, MatrixwiseState
from squnitary.training import steps
from squnitary.training.batches import Batch, round_up
from squnitary.training.steps import State, Stepper

MIN_WORK = 1 << 22  # for a thread, in rows times weights: a few milliseconds of a gradient
_HOLE_WORK = 4  # about what a row with holes costs, beside a complete one

_gradient = jax.jit(steps.gradient, static_argnums=0)
_apply_update = jax.jit(steps.apply_update, static_argnums=0, donate_argnums=1)


def select_stepper(stepper: Stepper, model: Any, complete: int, incomplete: int) -> Any:
    """What takes the steps soonest, for batches with these numbers of rows."""
    divided = None if incomplete else _divide(stepper, model, complete)
    if divided is not None:
        return ByForests(stepper, model, divided)
    work = (complete + _HOLE_WORK * incomplete) * model.num_parameters
    threads = min(cores.available_cores(), (complete + incomplete) // MIN_ROWS, work // MIN_WORK)
    if stepper.mesh is None and threads > 1:
        return ByRows(stepper, threads)
    return SingleProgram(stepper)


class SingleProgram:
    """One program for several steps. On a mesh, XLA partitions it."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper

    def begin(self, model: Any) -> State:
        return self._stepper.begin(model)

    def resume(self, whole: State) -> State:
        return whole

    def whole(self, state: State) -> State:
        return state

    def model(self, state: State) -> Any:
        return state[0]

    def run(self, state: State, *arguments: Any) -> tuple[State, Any, Any]:
        return self._stepper.run(state, *arguments)


class ByRows(SingleProgram):
    """A thread for each part of the rows finds its gradient. It suits any model and optimiser."""

    def __init__(self, stepper: Stepper, threads: int) -> None:
        super().__init__(stepper)
        self._threads = threads

    def run(self, state: State, *arguments: Any) -> tuple[State, Any, Any]:
        *batches, rates, count = arguments
        losses = np.zeros_like(rates)
        skipped = np.zeros(len(rates), np.int32)
        for step in range(count):
            rows = jax.tree.map(lambda array, step=step: array[step], tuple(batches))
            parts = self._gradients(state[0], rows)
            state, sums = _apply_update(self._stepper, state, parts, rows, rates[step])
            sums = jax.tree.map(np.asarray, sums)
            losses[step] = sums.mean
            skipped[step] = sums.impossible
        return state, losses, skipped

    def _gradients(self, model: Any, rows: Any) -> list[Any]:
        def of_part(number: int) -> Any:
            own = tuple(batch and self._part(batch, number) for batch in rows)
            return jax.block_until_ready(_gradient(self._stepper, model, own))

        return cores.in_threads(of_part, range(self._threads), self._threads)

    def _part(self, batch: Batch, number: int) -> Batch:
        """Parts of one size share a compilation, so the last is filled with uncounted rows."""
        rows = len(batch.x)
        size = round_up(-(-rows // self._threads), 1)
        index = np.arange(number * size, (number + 1) * size)
        return Batch(batch.x[index % rows], batch.counted[index % rows] & (index < rows))


class ByForests:
    """A core or a device for each forest of a divided tree. This divides the optimiser too."""

    def __init__(self, stepper: Stepper, model: Model, divided: Division) -> None:
        self._devices = stepper.devices
        self._structure = jax.tree.structure(model)
        self._setup = Setup(divided, _RuleAt(stepper), self._devices.row_axes)
        if stepper.mesh is None:
            self._workers: Any = ForestThreads(self._setup, np.dtype(model.dtype))
        else:
            self._workers = ForestMesh(self._setup, np.dtype(model.dtype), self._devices)

    def begin(self, model: Model) -> Any:
        return self._workers.put(shares.deal(self._setup, _on_host(model.weights), None))

    def resume(self, whole: State) -> Any:
        model, moments = _on_host(whole)
        return self._workers.put(shares.deal(self._setup, model.weights, moments.by_leaf))

    def whole(self, state: Any) -> State:
        stores = self._workers.get(state, lambda stores: stores)
        return self.model(state), MatrixwiseState(shares.collect_states(self._setup, stores))

    def model(self, state: Any) -> Model:
        weights = self._workers.get(state, lambda stores: [weight for weight, _ in stores])
        model = self._structure.unflatten(shares.collect_stacks(self._setup, weights))
        return (
            jax.device_put(model) if self._devices.mesh is None else self._devices.put_model(model)
        )

    def run(
        self, state: Any, complete: Batch, incomplete: None, rates: Any, count: int
    ) -> tuple[Any, np.ndarray, np.ndarray]:
        state, sums = self._workers.run(state, complete.x, complete.counted, rates, count)
        unused = 0, len(rates) - count
        return state, np.pad(sums.mean, unused), np.pad(sums.impossible, unused)


@dataclass(frozen=True)
class _RuleAt:
    """The optimiser's rule by learning rate. Equal steppers give equal ones, and share programs."""

    stepper: Stepper

    def __call__(self, rate: Any) -> optax.GradientTransformation:
        optimizer = self.stepper.transformation(rate)
        assert isinstance(optimizer, Matrixwise)
        return optimizer.rule


def _divide(stepper: Stepper, model: Any, rows: int) -> Division | None:
    if not isinstance(model, Model) or not _has_rule_for_each_matrix(stepper):
        return None
    program = model._program
    if program.folded.circuit != model.circuit:  # padded, so its folds are not its stacks
        return None
    arithmetic = Vectors(stepper.clip) if model.unitary else Normalised()
    devices = stepper.devices
    arguments = program.folded, arithmetic, rows // devices.rows, program.target
    if devices.mesh is None:
        return division.divide_among_cores(*arguments, cores.available_cores())
    return division.divide(*arguments, devices.folds) if devices.folds > 1 else None


def _has_rule_for_each_matrix(stepper: Stepper) -> bool:
    """Whether the optimiser has a rule whose state is numbers: scalars, or some for each matrix."""
    optimizer = stepper.transformation()
    if not isinstance(optimizer, Matrixwise):
        return False
    matrices = 7  # any number that no other axis has
    stack = jax.ShapeDtypeStruct((matrices, 1, 2, 3), np.float32)
    return all(
        leaf.shape[:1] in ((), (matrices,)) and jax.numpy.issubdtype(leaf.dtype, np.number)
        for leaf in jax.tree.leaves(jax.eval_shape(optimizer.rule.init, stack))
    )


def _on_host(tree: Any) -> Any:
    return jax.tree.map(lambda array: fetch(array, array.shape), tree)
