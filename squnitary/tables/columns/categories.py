"""Unordered columns: a state for each label."""

import hashlib
import unicodedata
from functools import cached_property
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import pandas as pd

from squnitary.tables.columns.cells import (
    LABEL_TYPES,
    as_numbers,
    as_seconds,
    as_truths,
    distinct,
    label,
    map_labels,
)
from squnitary.tables.columns.column import (
    UNSEEN,
    Column,
    Condition,
    Encoded,
    as_cell,
    is_several,
    looked_up,
    stand_in_below,
)
from squnitary.tables.notes import first_cell, note

MAX_STATES = 1024
_BOOLEAN_NOVELTY = 1e-6  # the probability of a third value in a boolean column
_SHOWN_LABELS = 4

Label = bool | int | float | str


class Categories(Column, frozen=True, tag="categories"):
    """An unordered column.

    Attributes:
        labels: False then true in a boolean column, and otherwise the commonest first.
        counts: How often training saw each label.
        most_states: Past this many, the rarest labels share the last state. The default is that of
            the files of version 1.
        label_type: A key of `LABEL_TYPES`, if the labels are the text of other objects.
        salt: If given, `labels` holds only salted hashes, and new cells get pseudonyms.
    """

    kind: Literal["categorical", "boolean", "constant"]
    labels: tuple[Label, ...]
    counts: tuple[int, ...]
    most_states: Annotated[int, msgspec.Meta(ge=2, le=MAX_STATES)] = 64
    label_type: str | None = None
    salt: str | None = None

    def __post_init__(self) -> None:
        if len(self.labels) != len(self.counts) or min(self.counts, default=0) < 1:
            raise ValueError(f"Column {self.name!r} needs a positive count for each label")
        if self.label_type not in (None, *LABEL_TYPES):
            raise ValueError(f"The labels of {self.name!r} have an unknown type")

    @cached_property
    def masses(self) -> np.ndarray:  # pyright: ignore[reportIncompatibleMethodOverride]
        return np.bincount(self.label_states, self.counts) / sum(self.counts)

    @cached_property
    def shown_labels(self) -> tuple[Label, ...]:
        """The labels, or their pseudonyms."""
        if self.salt is None:
            return self.labels
        return tuple(f"{self.name} ~{number + 1}" for number in range(len(self.labels)))

    @property
    def stand_in(self) -> float | None:
        numbers = as_numbers(pd.Series(self.shown_labels))
        return None if np.isnan(numbers).any() else stand_in_below(numbers.min(), numbers.max())

    @property
    def novelty(self) -> float:
        """The probability that a cell holds a new label, by Good and Turing's estimate."""
        if self.kind == "boolean" or not self.is_written:
            return _BOOLEAN_NOVELTY
        return (self.counts.count(1) + 1) / (sum(self.counts) + 2)

    @property
    def label_states(self) -> np.ndarray:
        """(labels,) the state of each label."""
        return np.minimum(np.arange(len(self.labels)), self.most_states - 1)

    def label_fractions(self, condition: Condition = None) -> np.ndarray:
        """(labels,) the probability of each label within its state, among the allowed ones."""
        states = self.label_states
        counts = np.array(self.counts) * (True if condition is None else condition)
        return counts / np.maximum(np.bincount(states, counts), 1)[states]

    def parse(self, cells: pd.Series) -> np.ndarray:
        """(rows,) each cell's position among the labels. A hole or an unseen label gives NaN."""
        if self.kind == "boolean":
            return as_truths(cells)
        shown = {label(value): place for place, value in enumerate(self.shown_labels)}
        stored = {value: place for place, value in enumerate(self.labels)}

        def position(text: str) -> float:
            if text in shown or self.salt is None:
                return shown.get(text, np.nan)
            return stored.get(_hashed(text, self.salt), np.nan)

        positions = map_labels(cells, lambda texts: list(map(position, texts)))
        if self.kind == "constant":
            # A constant has lost its kind, so try each: 1.50 is 1.5, and TRUE is true.
            for read in (as_numbers, as_truths, as_seconds):
                positions[read(cells) == read(pd.Series(self.shown_labels))] = 0
        return positions

    def read(self, cells: pd.Series) -> np.ndarray:
        positions = self.parse(cells)
        unseen = np.isnan(positions) & cells.notna().to_numpy()
        if unseen.any():
            cell = first_cell(cells, unseen)
            note(f"{cell} was not seen in training; it counts as rare and new.")
        return np.where(unseen, UNSEEN, positions)

    def encode(self, values: np.ndarray) -> Encoded:
        """An unseen label has no state, like a hole."""
        known = np.isfinite(values)
        factor = np.where(values == UNSEEN, self.novelty, 1.0)
        positions = np.where(known, values, 0).astype(int)
        factor[known] = (1 - self.novelty) * self.label_fractions()[positions[known]]
        return Encoded(np.where(known, self.label_states[positions], np.nan), np.log(factor))

    def draw(
        self, states: np.ndarray, uniforms: np.ndarray, condition: Condition = None
    ) -> np.ndarray:
        last = self.states - 1  # the only state that may hold several labels
        cumulative = self.label_fractions(condition)[last:].cumsum()
        within = np.searchsorted(cumulative[:-1], uniforms * cumulative[-1], "right")
        return np.where(states == last, last + within, states).astype(float)

    def decode(self, values: np.ndarray, like: pd.Series | None = None) -> pd.Series:
        """A pseudonym gives way to the real label, wherever the cells `like` hold that."""
        labels = pd.Series(self.shown_labels)
        if self.label_type:
            labels = labels.map(LABEL_TYPES[self.label_type])
        if self.salt is not None and like is not None:
            real = pd.Series(distinct(like)[1], dtype=object)
            positions = self.parse(real)
            is_known = ~np.isnan(positions)
            labels = labels.astype(object)
            labels.iloc[positions[is_known].astype(int)] = real.to_numpy()[is_known]
        return labels.take(values.astype(int)).reset_index(drop=True)

    def log_tail(self, values: np.ndarray) -> np.ndarray:
        states, log_factor = self.encode(values)
        return log_factor + np.log(looked_up(self.masses, states, 1))

    def parse_condition(self, given: Any) -> np.ndarray:
        allowed = np.zeros(len(self.labels), bool)
        for value in given if is_several(given) else [given]:
            [position] = self.parse(as_cell(self.name, value))
            if np.isnan(position):
                raise ValueError(
                    f"Column {self.name!r} never held {value!r} in training, so nothing is known "
                    f"given it. Its values are {self.describe()}."
                )
            allowed[int(position)] = True
        if not allowed.any():
            raise ValueError(f"The set of labels for {self.name!r} is empty.")
        return allowed

    def only_value(self, condition: np.ndarray) -> float:
        return float(condition.argmax()) if condition.sum() == 1 else np.nan

    def meets(self, values: np.ndarray, condition: np.ndarray) -> np.ndarray:
        return np.isin(values, np.flatnonzero(condition))

    def fractions(self, condition: np.ndarray) -> np.ndarray:
        """The condition may have leading axes, which the result keeps."""
        return np.add.reduceat(condition * self.label_fractions(), np.arange(self.states), axis=-1)

    def describe(self) -> str:
        shown = ", ".join(repr(value)[:24] for value in self.shown_labels[:_SHOWN_LABELS])
        if len(self.labels) > _SHOWN_LABELS:
            shown += f", … ({len(self.labels):,} in all)"
        return shown if self.salt is None else f"the pseudonyms {shown}"


def fit_categories(name: str, cells: pd.Series, is_hidden: bool = False) -> Categories:
    """Describe a column of labels without holes, under pseudonyms if it `is_hidden`."""
    codes, values = distinct(cells)
    # Values with one label, such as 3 and "3", become one category, spelled as the first is.
    texts = np.array([label(value) for value in values], dtype=object)
    _, first, category_of = np.unique(texts, return_index=True, return_inverse=True)
    counts = np.bincount(category_of[codes])
    order = np.argsort(-counts, kind="stable")
    labels = tuple(_storable(value) for value in values[first][order])
    _note_lookalikes(name, labels)
    kind = "categorical" if len(labels) > 1 else "constant"
    counts = tuple(counts[order].tolist())
    if not is_hidden:
        return Categories(name, kind, labels, counts, label_type=_label_type(values))
    # The salt comes from the whole column. So tables share no hash, and a fit can be repeated.
    texts = [label(value) for value in labels]
    salt = _hashed(repr((texts, counts)), name)
    return Categories(name, kind, tuple(_hashed(text, salt) for text in texts), counts, salt=salt)


def fit_boolean(name: str, cells: pd.Series) -> Categories:
    """Describe a column of truth values without holes. Raises a ValueError for another cell."""
    truths = as_truths(cells)
    if np.isnan(truths).any():
        raise ValueError(
            f"{first_cell(cells, np.isnan(truths))} is not true/false, yes/no or 1/0. "
            "Correct it, mark it as missing, or make the column categorical."
        )
    _, first, counts = np.unique(truths, return_index=True, return_counts=True)
    labels = tuple(_storable(cells.iloc[row]) for row in first)
    kind = "boolean" if len(labels) == 2 else "constant"
    return Categories(name, kind, labels, tuple(counts.tolist()))


def _hashed(text: str, salt: str) -> str:
    return hashlib.sha256(f"{salt}\0{text}".encode(errors="surrogatepass")).hexdigest()[:20]


def _label_type(values: np.ndarray) -> str | None:
    """The key of `LABEL_TYPES` that turns the labels of the values back into them, if any."""
    kind = pd.api.types.infer_dtype(values)
    try:
        return kind if all(LABEL_TYPES[kind](label(value)) == value for value in values) else None
    except (KeyError, ValueError):
        return None


def _note_lookalikes(name: str, labels: tuple[Any, ...]) -> None:
    """Labels that differ only in case, width or a full stop may be mistyped, or may be meant."""
    seen: dict[str, Any] = {}
    for value in labels:
        key = unicodedata.normalize("NFKC", str(value)).casefold().rstrip(".")
        if key in seen:
            note(f"Column {name!r} holds both {seen[key]!r} and {value!r}, as separate labels.")
            return
        seen[key] = value


def _storable(value: Any) -> Label:
    """A label as JSON can hold it."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool | int) or (isinstance(value, float) and np.isfinite(value)):
        return value
    return label(value)
