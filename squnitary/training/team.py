"""Training on all cores of a CPU, with a thread for each forest of a divided tree.

A step consists of small operations, so it needs threads for the reason given in `models.cores`.
Dividing the tree, not the rows, also divides the optimiser's work.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import joblib
import numpy as np
from jax import Array

from squnitary._compiler.emit.slots import Slots
from squnitary._compiler.lower.division import Division, divide
from squnitary._compiler.lower.folds import fold
from squnitary.models import Model
from squnitary.training import passes, shares
from squnitary.training.batches import Batch
from squnitary.training.passes import Route
from squnitary.training.shares import Share
from squnitary.training.steps import State, Stepper

Programs = tuple[Future[Any], list[Future[Any]], Any]  # forward, backward by stage, and the turn


def quickest(stepper: Stepper, model: Any, complete: int, incomplete: int) -> "Solo | Team":
    """What takes the steps of `stepper` soonest, for batches with these numbers of rows."""
    if (
        stepper.mesh is None
        and not incomplete
        and isinstance(model, Model)
        and model.unitary
        and jax.default_backend() == "cpu"
        and shares.divides(stepper)
        and (division := divide(fold(model.circuit), complete, joblib.cpu_count()))
    ):
        return Team(stepper, division)
    return Solo(stepper)


class Solo:
    """One program for the whole step, on the state that a checkpoint holds."""

    def __init__(self, stepper: Stepper) -> None:
        self.begin, self.run = stepper.begin, stepper.run

    def resume(self, whole: State) -> State:
        return whole

    def whole(self, state: State) -> State:
        return state

    def model(self, state: State) -> Any:
        return state[0]


class Team:
    """Takes the same steps as `Solo`, on a state that is a share for each forest."""

    def __init__(self, stepper: Stepper, division: Division) -> None:
        self._stepper, self._division = stepper, division
        sweeps = division.top, *division.forests
        self._top, *self._forests = jax.device_put([passes.routes_of(sweep) for sweep in sweeps])
        self._threads = ThreadPoolExecutor(len(self._forests))
        self._programs: Programs | None = None

    def begin(self, model: Model) -> list[Share]:
        return shares.share_out(self._division, self._stepper, model, None)

    def resume(self, whole: State) -> list[Share]:
        return shares.share_out(self._division, self._stepper, *whole)

    def whole(self, state: list[Share]) -> State:
        return self.model(state), shares.moments_of(self._division, self._stepper, state)

    def model(self, state: list[Share]) -> Model:
        return shares.model_of(self._division, state)

    def run(
        self, state: list[Share], complete: Batch, incomplete: None, rates: Any, count: int
    ) -> tuple[list[Share], np.ndarray, np.ndarray]:
        losses, skipped = np.zeros_like(rates), np.zeros(len(rates), np.int32)
        for step in range(count):
            rows = jax.device_put((complete.x[step].T, complete.counted[step], rates[step]))
            state, (losses[step], skipped[step]) = self._step(state, *rows)
        return state, losses, skipped

    def _step(self, state: list[Share], x: Array, counted: Array, rate: Array) -> Any:
        self._programs = self._programs or self._compile(state[0], x, counted, rate)
        (forward, backwards, turn), (*stages, root) = self._programs, self._division.top.stages

        def up(share: Share, routes: list[Route]) -> Share:
            slots = forward.result()(share.slots, share.weights, routes, x)
            return share._replace(slots=jax.block_until_ready(slots))

        def down(share: Share, routes: list[Route]) -> Share:
            for stage, backward, route in reversed([*zip(stages, backwards, routes, strict=True)]):
                found = backward.result()(share.part(stage.fold), route, x, rate, seed)
                share = share.with_part(stage.fold, jax.block_until_ready(found))
            return share

        first, *others = state = list(self._threads.map(up, state, self._forests))
        first = up(_with_border(first, shares.border_of(self._division, state)), self._top)
        found, seed, loss = turn(first.part(root.fold), x, counted, rate)
        first = down(first.with_part(root.fold, found), self._top)
        border = shares.border_of(self._division, [first] * len(state))
        state = [first, *(_with_border(share, border) for share in others)]
        return list(self._threads.map(down, state, self._forests)), loss

    def _compile(self, share: Share, x: Array, counted: Array, rate: Array) -> Programs:
        """Traced in the caller's thread, whose settings, such as 64-bit numbers, others lack."""
        top, stepper, slots = self._division.top, self._stepper, share.slots
        *stages, root = top.stages
        value = slots.values[root.shape.width]
        seed = jax.ShapeDtypeStruct((1, *value.shape[1:]), value.dtype)

        # One program compiles while the next is traced, and the last while the first ones run.
        compiler, backwards = ThreadPoolExecutor(1), []
        forward = compiler.submit(
            passes.forward.lower(top, slots, share.weights, self._top, x).compile
        )
        for stage, route in reversed([*zip(stages, self._top, strict=True)]):
            part = share.part(stage.fold)
            lowered = passes.backward.lower(top, stage, stepper, part, route, x, rate, seed)
            backwards.insert(0, compiler.submit(lowered.compile))
        compiler.shutdown(wait=False)
        turn = passes.turn.lower(top, stepper, share.part(root.fold), x, counted, rate)
        return forward, backwards, turn.compile()


def _with_border(share: Share, border: Slots) -> Share:
    return share._replace(slots=passes.with_border(share.slots, border))
