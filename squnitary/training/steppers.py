"""Three ways to spread the steps of a `Stepper` over cores or devices. All take the same steps.

Each has `begin` and `run` as `Stepper` does, on a state of its own, which `whole` and `resume`
turn into `Stepper`'s and back.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
import optax

from squnitary._compiler.emit.marginals import Marginals
from squnitary._compiler.emit.normalised import Normalised
from squnitary._compiler.emit.vectors import Vectors
from squnitary._compiler.lower import division
from squnitary._compiler.lower.division import Division
from squnitary._compiler.parallel import cores, shares
from squnitary._compiler.parallel.devices import fetch
from squnitary._compiler.parallel.forest_mesh import ForestMesh
from squnitary._compiler.parallel.forest_threads import ForestThreads
from squnitary._compiler.parallel.passes import Tree
from squnitary._compiler.parallel.rows import MIN_ROWS
from squnitary.optim.matrixwise import Matrixwise, MatrixwiseState
from squnitary.training import steps
from squnitary.training.batches import Batch, round_up
from squnitary.training.modules import count_parameters
from squnitary.training.steps import State, Stepper

MIN_WORK = 1 << 22  # for a thread, in rows times weights: a few milliseconds of a gradient
_HOLE_WORK = 4  # about what a row with holes costs, beside a complete one
_MAX_COMPONENTS = 8  # of a mixture that is divided by forests: one program has all their roots

_apply_update = jax.jit(steps.apply_update, static_argnums=0, donate_argnums=1)


@partial(jax.jit, static_argnums=0, donate_argnums=3, keep_unused=True)
def _gradient(stepper: Stepper, model: Any, rows: Any, spent: Any) -> Any:
    """`spent` is an old gradient. It is not read, but lends its memory: fresh memory is slow."""
    return steps.gradient(stepper, model, rows)


def select_stepper(stepper: Stepper, model: Any, complete: int, incomplete: int) -> Any:
    """What takes the steps soonest, for batches with these numbers of rows."""
    if stepper.loss is None:
        divided = _divide(stepper, model, complete + incomplete, bool(incomplete))
        if divided is not None:
            return ByForests(stepper, model, divided)
    work = (complete + _HOLE_WORK * incomplete) * count_parameters(model)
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
        self._spent: list[Any] = [None] * threads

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
            spent = self._spent[number] or jax.tree.map(jax.numpy.zeros_like, model)
            self._spent[number], sums = _gradient(self._stepper, model, own, spent)
            return jax.block_until_ready((self._spent[number], sums))

        return cores.in_threads(of_part, range(self._threads), self._threads)

    def _part(self, batch: Batch, number: int) -> Batch:
        """Parts of one size share a compilation, so the last is filled with uncounted rows."""
        rows = len(batch.counted)
        size = round_up(-(-rows // self._threads), 1)
        index = np.arange(number * size, (number + 1) * size)
        x, counted = jax.tree.map(lambda array: array[index % rows], batch)
        return Batch(x, counted * (index < rows))


class ByForests:
    """A core or a device for each forest of a divided tree. This divides the optimiser too."""

    def __init__(self, stepper: Stepper, model: Any, divisions: list[Division]) -> None:
        self._devices = stepper.devices
        self._structure = jax.tree.structure(model)
        self._trees = tuple(
            Tree(own, _RuleAt(stepper), self._devices.row_axes) for own in divisions
        )
        if stepper.mesh is None:
            self._workers: Any = ForestThreads(self._trees, np.dtype(model.dtype))
        else:
            self._workers = ForestMesh(self._trees, np.dtype(model.dtype), self._devices)

    def begin(self, model: Any) -> Any:
        leaves = jax.tree.leaves(_on_host(model))
        return self._workers.put(shares.deal(self._trees, leaves, [None] * len(leaves)), True)

    def resume(self, whole: State) -> Any:
        model, moments = _on_host(whole)
        by_worker = shares.deal(self._trees, jax.tree.leaves(model), moments.by_leaf)
        return self._workers.put(by_worker, False)

    def whole(self, state: Any) -> State:
        by_worker = self._workers.get(state, lambda share: share)
        return self.model(state), MatrixwiseState(shares.collect_states(self._trees, by_worker))

    def model(self, state: Any) -> Any:
        by_worker = self._workers.get(state, shares.weights_of)
        model = self._structure.unflatten(shares.collect_leaves(self._trees, by_worker))
        if self._devices.mesh is None:
            return jax.device_put(model)
        return self._devices.put_model(model)

    def run(self, state: Any, *arguments: Any) -> tuple[Any, np.ndarray, np.ndarray]:
        *batches, rates, count = arguments
        # One sweep takes both kinds of rows, since a marginal costs a complete row nothing more.
        batch = jax.tree.map(lambda *own: np.concatenate(own, axis=1), *filter(None, batches))
        state, sums = self._workers.run(state, batch, rates, count)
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


def _divide(stepper: Stepper, model: Any, rows: int, has_holes: bool) -> list[Division] | None:
    """A division of each component, all among as many workers, if there is one."""
    programs = model._components.programs
    # A padded circuit's folds are not its stacks.
    is_padded = any(program.folded.circuit != program.circuit for program in programs)
    if is_padded or len(programs) > _MAX_COMPONENTS or not _has_rule_for_each_matrix(stepper):
        return None
    if model.unitary:
        arithmetic = Marginals(clip=stepper.clip) if has_holes else Vectors(stepper.clip)
    elif has_holes:  # these would need the Gram matrices first, from a sweep of their own
        return None
    else:
        arithmetic = Normalised()
    devices = stepper.devices
    arguments = arithmetic, rows // devices.rows, programs[0].target
    workers = devices.folds
    if devices.mesh is None:
        first = division.divide_among_cores(programs[0].folded, *arguments, cores.available_cores())
        workers = len(first.forests) if first else 1
    if workers == 1:
        return None
    divisions: Any = [division.divide(program.folded, *arguments, workers) for program in programs]
    return divisions if all(divisions) else None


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
