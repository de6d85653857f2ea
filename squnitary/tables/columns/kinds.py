"""How each kind of column maps to one variable of a circuit, and back. Saved as JSON."""

from typing import Literal, NamedTuple

import msgspec
import numpy as np
import pandas as pd

from squnitary.tables.columns.cells import (
    SECONDS,
    as_numbers,
    as_seconds,
    as_truths,
    convert,
    label,
)
from squnitary.tables.columns.transforms import Transform
from squnitary.tables.notes import first_cell, note

MAX_STATES = 64  # the rarest categories share the last state
_NOT_BOOLEAN = 1e-6  # the probability of a third value in a boolean column


class Encoded(NamedTuple):
    """Each cell's state of the circuit's variable, and its log probability within that state.

    A missing cell has the state NaN and the factor 0.
    """

    states: np.ndarray
    log_factor: np.ndarray


class Ignored(msgspec.Struct, frozen=True, tag="ignored"):
    name: str
    kind: Literal["empty", "identifier", "dropped"]

    def describe(self) -> str:
        reasons = {"empty": "has no values", "identifier": "hardly any value repeats"}
        return f"not modelled: {reasons.get(self.kind, 'on request')}"


class Categories(msgspec.Struct, frozen=True, tag="categories"):
    """Labels with their training counts: false then true, or else the commonest first."""

    name: str
    kind: Literal["categorical", "boolean", "constant"]
    labels: tuple[bool | int | float | str, ...]
    counts: tuple[int, ...]

    def __post_init__(self) -> None:
        if len(self.labels) != len(self.counts) or min(self.counts, default=0) < 1:
            raise ValueError(f"Column {self.name!r} needs a positive count for each label")

    @property
    def states(self) -> int:
        return min(len(self.labels), MAX_STATES)

    @property
    def masses(self) -> np.ndarray:
        """The probability of each state, with nothing else known."""
        return np.bincount(self.shares()[0], self.counts) / sum(self.counts)

    @property
    def novelty(self) -> float:
        """The probability that a cell holds a new label, by Good and Turing's estimate."""
        if self.kind == "boolean":
            return _NOT_BOOLEAN
        return (self.counts.count(1) + 1) / (sum(self.counts) + 2)

    def shares(self) -> tuple[np.ndarray, np.ndarray]:
        """Each label's state, and its probability within that state."""
        states = np.minimum(np.arange(len(self.labels)), MAX_STATES - 1)
        return states, np.array(self.counts) / np.bincount(states, self.counts)[states]

    def parse(self, cells: pd.Series) -> np.ndarray:
        """Each cell's position among the labels. Missing and unseen cells give NaN."""
        if self.kind == "boolean":
            return as_truths(cells)
        positions = {label(value): position for position, value in enumerate(self.labels)}
        found = convert(cells, lambda labels: [positions.get(text, np.nan) for text in labels])
        if self.kind == "constant":  # 1.50 is 1.5, and TRUE is true
            for read in (as_numbers, as_truths, as_seconds):
                found[read(cells) == read(pd.Series(self.labels))] = 0
        return found

    def encode(self, cells: pd.Series) -> Encoded:
        found = self.parse(cells)
        known, (states, shares) = ~np.isnan(found), self.shares()
        if (unseen := ~known & cells.notna().to_numpy()).any():
            note(
                f"{first_cell(cells, unseen)} was not seen in training; it counts as rare and new."
            )
        positions = np.where(known, found, 0).astype(int)
        state = np.where(known, states[positions], np.nan)
        factor = np.where(unseen, self.novelty, 1.0)
        factor[known] = (1 - self.novelty) * shares[positions[known]]
        return Encoded(state, np.log(factor))

    def draw(self, states: np.ndarray, rng: np.random.Generator) -> pd.Series:
        """A label for each state. The shared state gives its labels in their proportions."""
        positions, last = states.astype(int), self.states - 1
        shares = self.shares()[1][last:]
        positions[states == last] += rng.choice(len(shares), np.sum(states == last), p=shares)
        return self.decode(positions)

    def decode(self, positions: np.ndarray) -> pd.Series:
        return pd.Series(self.labels).take(positions).reset_index(drop=True)

    def describe(self) -> str:
        shown = ", ".join(repr(value)[:24] for value in self.labels[:4])
        return shown + (f", … ({len(self.labels):,} in all)" if len(self.labels) > 4 else "")


class Numbers(msgspec.Struct, frozen=True, tag="numbers"):
    """An ordered column. A date is a whole number of days, and a time is a number of seconds.

    The circuit sees which bin a value is in. `edges` are the levels of the transform, from 0 to 1,
    at which the bins meet, and within a bin the column follows its transform.
    """

    name: str
    kind: Literal["integer", "continuous", "date", "time"]
    transform: Transform
    edges: tuple[float, ...]

    def __post_init__(self) -> None:
        if self.edges[:1] + self.edges[-1:] != (0, 1) or np.any(np.diff(self.edges) <= 0):
            raise ValueError(f"Column {self.name!r} needs edges that rise from 0 to 1")

    @property
    def states(self) -> int:
        return len(self.edges) - 1

    @property
    def masses(self) -> np.ndarray:
        return np.diff(self.edges)

    def parse(self, cells: pd.Series) -> np.ndarray:
        return parse_ordered(cells, self.kind)

    def encode(self, cells: pd.Series) -> Encoded:
        values = self.parse(cells)
        if self.kind == "date":
            values = np.floor(values)
        elif self.kind == "integer" and (broken := values % 1 > 0).any():
            note(f"{first_cell(cells, broken)} is not an integer; it counts as the nearest one.")
            values = np.round(values)
        levels = np.mean(self.transform.interval(values, values), axis=0)
        states = np.searchsorted(self.edges[1:-1], levels)
        within = self.transform.log_density(values) - np.log(self.masses)[states]
        missing = np.isnan(values)
        return Encoded(np.where(missing, np.nan, states), np.where(missing, 0, within))

    def draw(
        self, states: np.ndarray, rng: np.random.Generator, levels: tuple[float, float] = (0, 1)
    ) -> pd.Series:
        """A value in each bin, from the part of it that lies between the `levels`."""
        edges, bins = np.clip(self.edges, *levels), states.astype(int)
        return self.decode(self.transform.inverse(rng.uniform(edges[bins], edges[bins + 1])))

    def decode(self, values: np.ndarray) -> pd.Series:
        """Values as the column's own type."""
        if self.kind == "continuous":
            return pd.Series(self._tidy(values))
        whole = np.round(values).astype(np.int64)
        if self.kind == "integer":
            return pd.Series(whole)
        return pd.Series((whole * SECONDS[self.kind]).astype("datetime64[s]"))

    def _tidy(self, values: np.ndarray) -> np.ndarray:
        """Drop the digits that are worth less than a millionth of the column's probability."""
        digits = np.ceil(6 + self.transform.log_density(values) / np.log(10))
        scale = 10.0 ** np.clip(digits, 0, 20)
        exact = (digits > 20) | np.isin(values, self.transform.spikes)
        return np.where(exact, values, np.round(values * scale) / scale)

    def describe(self) -> str:
        half = 0.5 if self.transform.integer else 0
        ends = np.array([self.transform.knots[0] + half, self.transform.knots[-1] - half])
        low, high = self.decode(ends).astype(str)
        spikes = ", ".join(self.decode(self.transform.spikes).astype(str))
        return f"{low} to {high}" + (f", spikes at {spikes}" if spikes else "")


Column = Categories | Numbers | Ignored


def parse_ordered(cells: pd.Series, kind: str) -> np.ndarray:
    """Cells as numbers in the unit of their kind. Raises for a cell that is something else."""
    values = as_seconds(cells) / SECONDS[kind] if kind in SECONDS else as_numbers(cells)
    if (bad := ~np.isfinite(values) & cells.notna().to_numpy()).any():
        wanted = "a date such as 2024-01-31" if kind in SECONDS else "a finite number"
        raise ValueError(
            f"{first_cell(cells, bad)} is not {wanted}. "
            "Correct it, mark it as missing, or make the column categorical."
        )
    return values
