"""The one sampler, behind `sample`, drawn imputations, and every answer that needs draws.

Each row has a seed of its own, from which all its noise is computed. So its draws do not depend on
the rows beside it.
"""

import zlib
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pandas as pd
from pandas.util import hash_pandas_object

from squnitary.models import Mixture
from squnitary.tables.columns.categories import Categories
from squnitary.tables.columns.column import Values
from squnitary.tables.model import inquiry
from squnitary.tables.model.conditions import Given
from squnitary.tables.rules import decoding
from squnitary.tables.rules.orders import Order
from squnitary.tables.rules.rule import Draft, Noise
from squnitary.tables.rules.schema import Schema

DRAWS = 128  # for each row, where one is not enough. Their mean errs by 1/11 of their spread
CHUNK_ROWS = 512  # that get so many at once
_CHUNK_CELLS = 1 << 22
_MOST_DRAWS = 1 << 20  # after which `sample` gives up, unless a fiftieth of them are accepted
_LEAST_ACCEPTED = 0.02


Drawn = tuple[
    Values, np.ndarray
]  # (rows, draws) values, and their faults as `decoding` counts them


def as_given(schema: Schema, observed: Values) -> Given:
    """Rows of a table, from `Schema.read`."""
    known = schema.known(observed)
    return Given({}, observed, known, schema.evidence(known))


def some_rows(given: Given, rows: np.ndarray) -> Given:
    """The rows of these numbers."""
    observed, known = ({n: cells[rows] for n, cells in values.items()} for values in given[1:3])
    return Given(given.conditions, observed, known, given.evidence[rows])


def row_seeds(observed: Values, seed: int, index: pd.Index | None = None) -> np.ndarray:
    """(rows,) from `seed` and each row's values, and from its label in the `index` if given."""
    seeds = np.full(len(next(iter(observed.values()))), seed % 2**64, np.uint64)
    for cells in observed.values():
        # NaN has many bit patterns, and zero has two.
        seeds = _mixed(seeds ^ np.where(np.isnan(cells), np.inf, cells + 0.0).view(np.uint64))
    if index is not None:
        hashes = hash_pandas_object(index)  # pyright: ignore[reportCallIssue]
        seeds = _mixed(seeds ^ hashes.to_numpy())
    return seeds


def new_draft(
    given: Given, names: Collection[str], count: int, proposals: Values, noise: Noise
) -> Draft:
    """`count` copies of each given row. A label that training did not have counts as a hole."""
    values = {n: np.where(np.isfinite(given.known[n]), given.known[n], np.nan) for n in names}
    is_new = {name: ~np.isfinite(given.observed[name]).repeat(count) for name in names}
    return Draft({n: cells.repeat(count) for n, cells in values.items()}, is_new, proposals, noise)


@dataclass(frozen=True)
class Drawer:
    """Draws the rows of a table, from its schema and the distribution of its variables."""

    schema: Schema
    mixture: Mixture

    def draw(
        self, given: Given, seeds: np.ndarray, count: int, wanted: Collection[str] = ()
    ) -> Drawn:
        """`count` draws of each given row, before any is rejected.

        Args:
            given: The rows.
            seeds: (rows,) unsigned integers.
            count: 1 or `DRAWS`.
            wanted: The columns to draw besides those in rules.
        """
        schema = self.schema
        seeds = _mixed(_mixed(seeds)[:, None] + np.arange(count, dtype=np.uint64))
        states = inquiry.complete(self.mixture, given.evidence, seeds).reshape(seeds.size, -1)

        @cache
        def noise(purpose: str) -> np.ndarray:
            bits = _mixed(seeds.ravel() ^ np.uint64(zlib.crc32(purpose.encode(errors="replace"))))
            return ((bits >> 12) + 0.5) / 2**52

        names = {
            *wanted,
            *given.conditions,
            *(name for rule in schema.rules for name in rule.members),
        }
        proposals = {
            n: np.zeros(seeds.size) for n in names if schema.modelled[n].kind == "constant"
        }
        for name in names & schema.places.keys():
            drawn = states[:, schema.places[name]]
            proposals[name] = schema.modelled[name].draw(
                drawn, noise(name), given.conditions.get(name)
            )
        for rule in schema.rules:
            for name, (allowed, case_of_row) in rule.allowed(schema.modelled, given.known).items():
                # Rare labels share a state, within which the circuit cannot tell the allowed ones.
                column = schema.modelled[name]
                assert isinstance(column, Categories)
                cases = case_of_row.repeat(count)
                for case in np.unique(cases) if len(column.labels) > column.states else ():
                    rows = cases == case
                    labels = allowed[case] & given.conditions.get(name, True)
                    drawn = states[rows, schema.places[name]]
                    proposals[name][rows] = column.draw(drawn, noise(name)[rows], labels)

        def decoded(draft: Draft) -> Drawn:
            decoding.decode(schema, draft, given.conditions)
            faults = decoding.faults(schema, draft, given.conditions)
            values = {name: cells.reshape(seeds.shape) for name, cells in draft.values.items()}
            return (values, faults.reshape(seeds.shape))

        first, faults = decoded(new_draft(given, names, count, proposals, noise))
        is_stuck = faults.min(axis=1, keepdims=True) >= decoding.BROKEN
        if count == 1 or given.conditions or not (is_stuck.any() and schema.of_kind(Order)):
            return first, faults
        # The given cells leave so little room that no draw falls in it. Such a row gets the nearest
        # values that keep its orders.
        draft = new_draft(given, names, count, proposals, noise)
        draft.room = partial(decoding.room_in_orders, schema)
        values, squeezed = decoded(draft)
        values = {name: np.where(is_stuck, values[name], first[name]) for name in names}
        return (values, np.where(is_stuck, squeezed, faults))

    def completions(self, given: Given, seeds: np.ndarray) -> Values:
        """(rows,) for each modelled column: one accepted draw of each row."""
        first, faults = self.draw(given, seeds, 1, self.schema.modelled)
        values = {name: cells[:, 0] for name, cells in first.items()}
        rejected = np.flatnonzero(faults)
        for rows in np.split(rejected, range(CHUNK_ROWS, len(rejected), CHUNK_ROWS)):
            if len(rows):
                again, faults = self.draw(
                    some_rows(given, rows), ~seeds[rows], DRAWS, self.schema.modelled
                )
                chosen = decoding.accepted(faults).argmax(axis=1)
                for name in values:
                    values[name][rows] = again[name][np.arange(len(rows)), chosen]
        return values

    def sample(
        self, given: Given, n: int, seed: int, wanted: Collection[str]
    ) -> tuple[Values, float]:
        """(n,) accepted draws of one given row, and the share of all draws that were accepted.

        Raises:
            ValueError: Hardly any draw meets the conditions.
        """
        rng = np.random.default_rng(seed)
        parts = {name: [np.zeros(0)] for name in wanted}
        most = int(np.clip(_CHUNK_CELLS // (DRAWS * len(wanted)), 16, CHUNK_ROWS))
        kept = 0
        total = 0
        while kept < n:
            if total > _MOST_DRAWS / (1 if kept else 16) and kept < _LEAST_ACCEPTED * total:
                raise ValueError(
                    "Hardly any row meets both the conditions and the rules. Widen them."
                )
            needed = (n - kept) * (total + 1) / (kept + 1)
            copies = int(np.clip(1.1 * needed / DRAWS + 1, 16, most))
            seeds = rng.integers(2**64, size=copies, dtype=np.uint64)
            rows = some_rows(given, np.zeros(copies, int))
            values, faults = self.draw(rows, seeds, DRAWS, wanted)
            is_kept = decoding.accepted(faults.reshape(1, -1))[0] & (
                faults.ravel() < decoding.BROKEN
            )
            for name in wanted:
                parts[name].append(values[name].ravel()[is_kept])
            kept += int(is_kept.sum())
            total += len(is_kept)
        return {name: np.concatenate(parts[name])[:n] for name in wanted}, kept / max(total, 1)


def _mixed(bits: np.ndarray) -> np.ndarray:
    """One step of the generator SplitMix64 (Steele, Lea and Flood, 2014), elementwise."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)
