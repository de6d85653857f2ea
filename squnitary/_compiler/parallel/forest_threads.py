"""A divided tree on a CPU's cores, with a thread for each forest.

`forest_mesh` runs the same step under `shard_map`, but needs a JAX device for each core, and JAX
has one unless it is told otherwise before it starts. docs/speed.md compares the two.
"""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np

from squnitary import _xla
from squnitary._compiler.emit.sweep import Store
from squnitary._compiler.parallel import cores, forests, shares
from squnitary._compiler.parallel.forests import Passes, Setup, StepRows, Worker
from squnitary._compiler.queries.loss import LossSums

_forward = jax.jit(forests.forward, static_argnums=0, donate_argnums=1)
_root_step = jax.jit(
    forests.root_step,
    static_argnums=0,
    donate_argnums=(1, 2),
    compiler_options=_xla.FAST_COMPILE_OPTIONS,
)
# One stage is one program: the compiler's memory follows the largest program, and stays taken.
_backward = jax.jit(forests.backward, static_argnums=(0, 1), donate_argnums=(2, 3))
_fresh_states = jax.jit(shares.fresh_states, static_argnums=0)


class ForestThreads:
    """Its state is a list of `Worker`s."""

    def __init__(self, setup: Setup, dtype: np.dtype) -> None:
        self._setup = setup
        self._dtype = dtype
        self._top = jax.device_put(forests.routes_of(setup.division.top))
        self._forests = jax.device_put(list(map(forests.routes_of, setup.division.forests)))
        self._passes: Passes | None = None

    def put(self, by_worker: Iterable[list[Store]]) -> list[Worker]:
        shapes = jax.eval_shape(partial(forests.blank_slots, self._setup, self._dtype))
        blank = jax.tree.map(lambda table: np.zeros(table.shape, table.dtype), shapes)
        workers = []
        for stores in map(_own_copy, by_worker):
            if stores[0][1] is None:
                weights = [weight for weight, _ in stores]
                stores = list(zip(weights, _fresh_states(self._setup, weights), strict=True))
            workers.append(Worker(stores, *_own_copy(blank)))
        return workers

    def get(self, workers: list[Worker], part: Callable[[list[Store]], Any]) -> list[Any]:
        """Some part of each worker's stores, in NumPy."""
        return [jax.tree.map(np.asarray, part(worker.stores)) for worker in workers]

    def run(
        self,
        workers: list[Worker],
        x: np.ndarray,
        counted: np.ndarray,
        rates: np.ndarray,
        count: int,
    ) -> tuple[list[Worker], LossSums]:
        """Take `count` steps on x (steps, rows, variables). The sums are (count,)."""
        steps = [jax.device_put(StepRows(x[n].T, counted[n], rates[n])) for n in range(count)]
        passes = self._passes = self._passes or self._compile(workers[0], steps[0])
        meeting = _Meeting(len(workers))

        def train(number: int) -> tuple[Worker, list[LossSums]]:
            worker = workers[number]
            step = partial(
                forests.train_step,
                self._setup,
                passes,
                partial(meeting.all_gather, number),
                (self._forests[number], self._top),
            )
            sums = []
            for rows in steps:
                worker, own = step(worker, rows)
                sums.append(own)
            return worker, sums

        results = meeting.run(train)
        sums = jax.tree.map(lambda *each: np.stack(each), *results[0][1])
        return [worker for worker, _ in results], sums

    def _compile(self, worker: Worker, rows: StepRows) -> Passes:
        """Each program compiles while the next is traced, and the last while the first ones run.

        Compiling two at once would be sooner, but doubles the compiler's memory.
        """
        setup = self._setup
        weights = [weight for weight, _ in worker.stores]
        compiler = ThreadPoolExecutor(1)
        lowered = _forward.lower(setup, worker.slots, worker.borders, weights, self._top, rows.x)
        forward = compiler.submit(lowered.compile)
        root_step = _root_step.lower(setup, worker.stores[setup.root_fold], worker.slots, rows)
        (_, state), _ = root_step.out_info
        backward_steps = []
        for stage, route in reversed([*zip(setup.stages, self._top, strict=True)]):
            lowered = _backward.lower(setup, stage, worker.stores[stage.fold], state, route, rows)
            backward_steps.insert(0, _when_compiled(compiler.submit(lowered.compile)))
        compiler.shutdown(wait=False)
        return Passes(_when_compiled(forward), root_step.compile(), backward_steps)


class _Meeting:
    """`all_gather` for threads."""

    def __init__(self, threads: int) -> None:
        self._offers: list[Any] = [None] * threads
        self._gathered: Any = None
        self._barrier = threading.Barrier(threads, self._stack)

    def all_gather(self, number: int, offer: Any) -> Any:
        self._offers[number] = offer
        self._barrier.wait()
        return self._gathered

    def run(self, work: Callable[[int], Any]) -> list[Any]:
        """`work` in each thread. If one fails, the others stop waiting, and its error is raised."""

        def guarded(number: int) -> Any:
            try:
                return work(number)
            except threading.BrokenBarrierError:
                return None
            except BaseException:
                self._barrier.abort()
                raise

        return cores.in_threads(guarded, range(len(self._offers)), len(self._offers))

    def _stack(self) -> None:
        self._gathered = jax.tree.map(lambda *offers: np.stack(offers), *self._offers)


def _when_compiled(program: Future[Any]) -> Callable[..., Any]:
    # Waiting for each result keeps a program on its thread. Queued ones would share XLA's.
    return lambda *arguments: jax.block_until_ready(program.result()(*arguments))


def _own_copy(tree: Any) -> Any:
    """In memory of XLA's own, which a pass may overwrite."""
    return jax.block_until_ready(jax.device_put(tree, may_alias=False))
