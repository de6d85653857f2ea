"""Where the batches of a run come from: an array, a source such as a data loader, or nowhere.

A feed gives the rows of several steps at a time, for one dispatch of the compiled step.
"""

import abc
import itertools
import math
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import jax
import numpy as np

from squnitary._checks import require_integer
from squnitary.training.objectives import Objective
from squnitary.training.rows import Batch, Rows, fill, round_up
from squnitary.training.settings import MAX_EPOCH_STEPS, SOURCE_ROWS, START_VALUES, Settings

MAX_DISPATCH_STEPS = 16
MAX_DISPATCH_VALUES = 2**23
MAX_DISPATCH_WORK = 2**36  # rows × parameters: Ctrl-C and checkpoints wait for a dispatch

Batches = tuple[Batch | None, Batch | None]  # the complete and the incomplete rows, if any


class Feed(abc.ABC):
    """The rows of a run, in the order in which it takes them.

    Attributes:
        per_dispatch: the most steps that are read at once.
        pool: training rows, from which the start and the training score draw theirs.
        suspects: rows that include those of the latest `read`, among which to seek one that the
            loss fails on. None if the loss reads no rows.
    """

    per_dispatch: int
    pool: Rows
    suspects: Rows | None

    @abc.abstractmethod
    def read(self, epoch: int, steps: range) -> tuple[Batches, int]:
        """The rows of these steps, and for how many of the steps there were any."""

    @abc.abstractmethod
    def identity(self, steps: int) -> dict[str, str]:
        """What must be the same for a checkpoint to be resumed. Raises if none can be."""

    def state(self) -> Any:
        """What a checkpoint needs besides the number of steps, as JSON data."""
        return None

    def restore(self, state: Any) -> None:
        """Undo `state`."""
        return None


class ArrayFeed(Feed):
    """Rows in a new order for each epoch, which follows from the key.

    Each step takes an equal part of the complete and of the incomplete rows.
    """

    def __init__(self, rows: Rows, objective: Objective, settings: Settings, devices: int) -> None:
        self.pool = self.suspects = rows
        self._settings = settings
        self._dtype = objective.dtype
        self._strata = objective.stratify(rows)
        self._shuffled: tuple[int, list[Rows]] = -1, []
        edges = np.arange(settings.steps_per_epoch + 1) * len(rows) // settings.steps_per_epoch
        complete_edges = edges * len(self._strata.complete) // len(rows)
        self._edges = complete_edges, edges - complete_edges
        self._sizes = [round_up(int(np.diff(edges).max()), devices) for edges in self._edges]
        most = _dispatch_steps(sum(self._sizes), rows, objective)
        self.per_dispatch = min(settings.steps_per_epoch, most)

    def read(self, epoch: int, steps: range) -> tuple[Batches, int]:
        if self._shuffled[0] != epoch:
            rng = self._settings.rng("order", epoch)
            self._shuffled = epoch, [rows[rng.permutation(len(rows))] for rows in self._strata]

        def batch(rows: Rows, edges: np.ndarray, size: int) -> Batch | None:
            groups = [rows[edges[step] : edges[step + 1]] for step in steps]
            return fill(groups, self.per_dispatch, size, rows, self._dtype) if size else None

        complete, incomplete = map(batch, self._shuffled[1], self._edges, self._sizes)
        return (complete, incomplete), len(steps)

    def identity(self, steps: int) -> dict[str, str]:
        return {"training data": self.pool.digest()}


class NoRows(Feed):
    """For a loss of the model alone. Each step has one row, which nothing reads."""

    per_dispatch = MAX_DISPATCH_STEPS
    pool = Rows.of(np.zeros((1, 1), np.float32), "no rows")
    suspects = None

    def read(self, epoch: int, steps: range) -> tuple[Batches, int]:
        batch = fill([self.pool] * len(steps), self.per_dispatch, 1, self.pool, None)
        return (batch, None), len(steps)

    def identity(self, steps: int) -> dict[str, str]:
        return {"number of steps": str(steps), "training data": "absent"}


class SourceFeed(Feed):
    """The batches of a source, such as Grain's or PyTorch's. When it ends it is started again."""

    def __init__(self, source: Iterable, objective: Objective, devices: int) -> None:
        self._source = source
        self._objective = objective
        self._devices = devices
        self._iterator: Any = iter(source)
        self._can_resume = all(hasattr(self._iterator, name) for name in ("get_state", "set_state"))
        self._waiting: Iterator[Rows] = iter(())  # batches that were read ahead
        first = self._read_ahead()
        self._sizes = [0, 0]  # the complete and the incomplete rows of a step, filled up
        self._make_room(first)
        self.pool = self.suspects = _joined(first, objective, "train")
        self.per_dispatch = _dispatch_steps(sum(self._sizes), self.pool, objective)

    def read(self, epoch: int, steps: range) -> tuple[Batches, int]:
        groups = list(itertools.islice(self._batches(), len(steps)))
        if not groups:
            return (None, None), 0
        self._make_room(groups)
        name = f"the batches of epoch {epoch + 1} from number {steps[0] + 1} on"
        rows = self.suspects = _joined(groups, self._objective, name)
        edges = np.cumsum([0, *map(len, groups)])
        by_step = [rows[first:stop] for first, stop in itertools.pairwise(edges)]
        batch = fill(by_step, self.per_dispatch, sum(self._sizes), rows, self._objective.dtype)
        return (batch, None) if self._sizes[0] else (None, batch), len(groups)

    def identity(self, steps: int) -> dict[str, str]:
        if not self._can_resume:
            raise ValueError(
                f"A run cannot be resumed from this {type(self._source).__name__}, since its "
                "iterator has no get_state and set_state, as Grain's have. Leave checkpoint out, "
                "and save the model in a callback; or pass the rows as an array, which may be lazy."
            )
        data = f"a source that begins with {self.pool.digest()}"
        return {"number of steps": str(steps), "training data": data}

    def state(self) -> Any:
        state = self._iterator.get_state()
        iterator = {"hex": state.hex()} if isinstance(state, bytes) else {"json": state}
        return iterator | {"sizes": self._sizes}

    def restore(self, state: Any) -> None:
        self._iterator.set_state(bytes.fromhex(state["hex"]) if "hex" in state else state["json"])
        self._sizes = state["sizes"]

    def _read_ahead(self) -> list[Rows]:
        """The first batches, which will be trained on all the same."""
        start = self._iterator.get_state() if self._can_resume else None
        first = []
        rows = 0
        for batch in self._iterator:
            first.append(self._objective.batch(batch, "a batch of train"))
            rows += len(first[-1])
            if rows >= min(SOURCE_ROWS, START_VALUES // first[0].row_size):
                break
        if not first:
            raise ValueError("train gives no batch.")
        if self._can_resume:
            self._iterator.set_state(start)
        else:
            self._waiting = iter(first)
        return first

    def _batches(self) -> Iterator[Rows]:
        """Nothing is read before it is asked for, so the iterator's state is that of the run."""
        yield from self._waiting
        is_new = False
        while True:
            batch = next(self._iterator, None)
            if batch is not None:
                yield self._objective.batch(batch, "a batch of train")
            elif is_new:  # it cannot start again
                return
            else:
                self._iterator = iter(self._source)
            is_new = batch is None

    def _make_room(self, groups: list[Rows]) -> None:
        """Sizes only grow, since each compiles. After one hole all rows take the marginal."""
        holes = [len(self._objective.stratify(group).incomplete) for group in groups]
        size = max(*self._sizes, round_up(max(map(len, groups)), self._devices))
        self._sizes = [0, size] if any(holes) or self._sizes[1] else [size, 0]


def is_source(data: object) -> bool:
    """Whether `data` gives batches, and is not itself rows."""
    is_rows = isinstance(data, Rows | list | tuple | dict | str) or hasattr(data, "shape")
    return not is_rows and not hasattr(data, "__array__") and isinstance(data, Iterable)


def count_batches(source: Any, steps_per_epoch: int | None) -> int:
    """The batches in an epoch of a source."""
    if steps_per_epoch is not None:
        return require_integer("steps_per_epoch", steps_per_epoch)
    try:
        return require_integer("The source's length", len(source), most=MAX_EPOCH_STEPS)
    except (TypeError, ValueError) as error:  # an endless Grain set has the length sys.maxsize
        raise ValueError(
            "The learning rate's schedule needs the number of batches in an epoch, and this "
            "source has no usable length. Pass steps_per_epoch."
        ) from error


def read_whole(data: Any, objective: Objective, name: str) -> Rows:
    """The rows of an array, or all batches of a finite source."""
    if not is_source(data):
        return objective.rows(data, name)
    if not isinstance(data, Sized) or len(data) > MAX_EPOCH_STEPS:
        raise ValueError(f"{name} is read whole, so it must be rows or a source with a length.")
    batches = [objective.batch(batch, f"a batch of {name}") for batch in data]  # pyright: ignore
    return _joined(batches, objective, name)


def _joined(groups: list[Rows], objective: Objective, name: str) -> Rows:
    def join(*parts: np.ndarray) -> np.ndarray:
        lengths = {part.shape[1:2] for part in parts}
        if objective.takes_sequences and len(lengths) > 1:
            [longest] = max(lengths)
            ends = [np.full((len(part), longest - part.shape[1]), np.nan) for part in parts]
            return np.concatenate([np.hstack(pair) for pair in zip(parts, ends, strict=True)])
        return np.concatenate(parts)

    source = jax.tree.map(join, *(group.source for group in groups))
    return Rows(source, np.arange(sum(map(len, groups))), name)


def _dispatch_steps(size: int, rows: Rows, objective: Objective) -> int:
    """How many steps one call takes, of `size` such rows each."""
    parameters = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(objective.trained))
    by_memory = MAX_DISPATCH_VALUES // (size * rows.row_size)
    by_time = MAX_DISPATCH_WORK // max(size * parameters, 1)
    return max(1, min(MAX_DISPATCH_STEPS, by_memory, by_time))
