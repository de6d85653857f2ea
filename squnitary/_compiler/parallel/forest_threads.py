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
from squnitary._compiler.parallel import cores, forests, passes, shares
from squnitary._compiler.parallel.forests import Programs, Routes, Scratch, Share, Trees
from squnitary._compiler.parallel.passes import StepRows
from squnitary._compiler.queries.loss import LossSums

Worker = tuple[Share, list[Scratch]]

_forward = jax.jit(passes.forward, static_argnums=0, donate_argnums=1)
_jit_root_step = partial(
    jax.jit, forests.root_step, static_argnums=0, donate_argnums=(1, 2, 3, 4), keep_unused=True
)
_root_step = _jit_root_step()
# Where cotangents overwrite the slots it clears no table, and all its work is small.
_small_root_step = _jit_root_step(compiler_options=_xla.FAST_COMPILE_OPTIONS)
# One stage is one program: the compiler's memory follows the largest program, and stays taken.
_backward = jax.jit(passes.backward, static_argnums=(0, 1), donate_argnums=(2, 3))
_fresh_states = jax.jit(shares.fresh_states, static_argnums=0)


class ForestThreads:
    """Its state is a list of workers."""

    def __init__(self, trees: Trees, dtype: np.dtype) -> None:
        self._trees = trees
        self._dtype = dtype
        top = [passes.routes_of(tree.division.top) for tree in trees]
        by_worker = zip(*(tree.division.forests for tree in trees), strict=True)
        routes = [Routes(list(map(passes.routes_of, own)), top) for own in by_worker]
        self._routes = jax.device_put(routes)
        self._programs: Programs | None = None

    def put(self, by_worker: Iterable[Share], is_fresh: bool) -> list[Worker]:
        shapes = jax.eval_shape(partial(forests.blank_scratches, self._trees, self._dtype))
        blank = jax.tree.map(lambda table: np.zeros(table.shape, table.dtype), shapes)
        workers = []
        for share in map(_own_copy, by_worker):
            if is_fresh:
                share = shares.with_states(share, _fresh_states(self._trees, share))
            workers.append((share, _own_copy(blank)))
        return workers

    def get(self, workers: list[Worker], part: Callable[[Share], Share]) -> list[Share]:
        """Some part of each worker's share, in NumPy."""
        return [jax.tree.map(np.asarray, part(share)) for share, _ in workers]

    def run(
        self, workers: list[Worker], batch: Any, rates: np.ndarray, count: int
    ) -> tuple[list[Worker], LossSums]:
        """Take `count` steps on a `Batch`. The sums are (count,)."""
        steps = [StepRows(batch.x[n].T, batch.counted[n], rates[n]) for n in range(count)]
        steps = jax.device_put(steps)
        programs = self._programs = self._programs or self._compile(workers[0], steps[0])
        meeting = _Meeting(len(workers))

        def train(number: int) -> tuple[Worker, list[LossSums]]:
            all_gather = partial(meeting.all_gather, number)
            fixed = self._trees, programs, all_gather, self._routes[number]
            worker = workers[number]
            sums = []
            for rows in steps:
                worker, own = forests.train_step(*fixed, worker, rows)
                sums.append(own)
            return worker, sums

        results = meeting.run(train)
        sums = jax.tree.map(lambda *each: np.stack(each), *results[0][1])
        return [worker for worker, _ in results], sums

    def _compile(self, worker: Worker, rows: StepRows) -> Programs:
        """Each program compiles while the next is traced, and the last while the first ones run.

        Compiling two at once would be sooner, but doubles the compiler's memory.
        """
        share, scratches = worker
        trees = self._trees
        top = self._routes[0].top
        numbers = {tree: number for number, tree in enumerate(trees)}  # equal trees share programs
        compiler = ThreadPoolExecutor(1)
        forward = {}
        for tree, number in numbers.items():
            slots, _, borders = scratches[number]
            weights = [weight for weight, _ in share.trees[number]]
            lowered = _forward.lower(tree, slots, borders, weights, top[number], rows)
            forward[tree] = _when_compiled(compiler.submit(lowered.compile))
        slots, spent, _ = map(list, zip(*scratches, strict=True))
        stores = forests.root_stores(trees, share)
        jitted = _small_root_step if trees[0].sweep.arithmetic.overwrites_slots else _root_step
        root_step = jitted.lower(trees, stores, share.amplitudes, slots, spent, rows)
        backward = {tree: [] for tree in numbers}
        for tree, number in numbers.items():
            _, state = root_step.out_info[0][number]
            for stage, route in reversed([*zip(tree.stages, top[number], strict=True)]):
                store = share.trees[number][stage.fold]
                lowered = _backward.lower(tree, stage, store, state, route, rows)
                backward[tree].insert(0, _when_compiled(compiler.submit(lowered.compile)))
        compiler.shutdown(wait=False)
        return Programs(
            [forward[t] for t in trees], root_step.compile(), [backward[t] for t in trees]
        )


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
