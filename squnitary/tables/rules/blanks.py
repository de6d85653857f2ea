"""Columns whose holes mean "does not apply": an owner's rent, or a box that is not ticked."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from squnitary.tables.columns.categories import Categories
from squnitary.tables.columns.cells import as_numbers
from squnitary.tables.columns.column import Column, Values
from squnitary.tables.columns.names import unused_name
from squnitary.tables.rules.lookups import LEAST_EVIDENCE, Entry, as_entry, possible_sources
from squnitary.tables.rules.rule import Columns, Draft, Names, Rule, exception_rate, most_exceptions


class Blank(Rule, frozen=True, tag="blank"):
    """The `target` is empty wherever the boolean `flag`, which is not written, is true.

    Attributes:
        has_strays: Whether the target has other holes too.
    """

    target: str
    flag: str
    has_strays: bool = False
    is_arithmetic = False

    def roles(self) -> tuple[Names, Names, Names]:
        return (self.flag,), (), (self.target,)  # the flag does not say which value there is

    def is_sound(self, columns: Columns) -> bool:
        is_named = {self.target, self.flag} <= set(columns)
        return (
            is_named and columns[self.flag].kind == "boolean" and not columns[self.flag].is_written
        )

    def decode(self, columns: Columns, draft: Draft) -> None:
        rows = (draft.values[self.flag] == 1) & draft.is_new[self.target]
        draft.is_absent[self.target] = rows
        draft.values[self.target] = np.where(rows, np.nan, draft.values[self.target])

    def describe(self) -> str:
        return f"{self.target!r} stays empty where it does not apply"


def add_blanks(
    columns: dict[str, Column],
    values: Values,
    entries: dict[str, list[Entry]],
    declared: Collection[str],
    search: bool,
) -> list[Blank]:
    """The rules, with their flags added to `columns`, and to the `entries` of their sources.

    They are the `declared` ones, the boxes, and any column that some labels always leave empty.
    """
    holes = pd.DataFrame({name: np.isnan(values[name]) for name in columns})
    names = [name for name in holes.columns[holes.any()] if columns[name].is_written]
    declared = [
        *declared,
        *(name for name in names if _is_box(columns[name], np.isnan(values[name]).mean())),
    ]
    holes = holes.loc[:, [name for name in names if search or name in declared]]
    best: dict[str, tuple[int, str, np.ndarray, bool]] = {}
    for source in possible_sources(columns) if len(holes.columns) else ():
        grouped = holes.groupby(values[source.name])
        rows = grouped.size().reindex(range(len(source.labels)), fill_value=0).to_numpy()
        counts = grouped.sum().reindex(range(len(source.labels)), fill_value=0)
        least = rows - np.array(list(map(most_exceptions, rows)))
        for name in holes.columns[counts.ge(least, axis=0).any()]:
            empty, has_strays = _empty_labels(rows, counts[name].to_numpy(), least)
            if rows[empty].sum() > best.get(name, [0])[0]:
                best[name] = (rows[empty].sum(), source.name, empty, has_strays)
    rules = []
    for name in dict.fromkeys([*best, *declared]):
        is_hole = np.isnan(values[name])
        counts = (int(np.sum(~is_hole)), max(int(is_hole.sum()), 1))
        flag = unused_name(f"{name} does not apply", columns)
        columns[flag] = Categories(flag, "boolean", (False, True), counts, is_written=False)
        has_strays = False
        # The user's word makes every hole one that does not apply, which no label may explain.
        if name in best and not (name in declared and best[name][3]):
            _, source, empty, has_strays = best[name]
            is_empty = np.isin(values[source], np.flatnonzero(empty))
            kept = np.where(np.isnan(values[source]), np.nan, is_hole | ~is_empty)
            entries.setdefault(source, []).append(as_entry(flag, 1.0 * empty, exception_rate(kept)))
            columns[flag] = columns[flag].derived()
        rules.append(Blank(name, flag, has_strays))
    return rules


def _is_box(column: Column, share_of_holes: float) -> bool:
    """Whether a column with holes is either ticked or blank. Filling it would tick every row.

    Only a number other than 1, which most rows have, is a constant with a few holes.
    """
    if column.kind != "constant":
        return False
    [number] = as_numbers(column.decode(np.zeros(1)))
    return np.isnan(number) or number == 1 or share_of_holes >= 0.5


def _empty_labels(
    rows: np.ndarray, holes: np.ndarray, least: np.ndarray
) -> tuple[np.ndarray, bool]:
    """The labels with at `least` so many holes, beyond chance, and whether any other has one."""
    empty = (holes >= least) & (rows > 0)
    share = max(holes.sum(), 1) / rows.sum()
    # Each row with a value costs what it takes to name that row.
    evidence = -holes * np.log(share) - (rows - holes) * np.log(np.maximum(rows * (1 - share), 1))
    if holes[~empty].any():
        return empty & (evidence > LEAST_EVIDENCE / 2 + np.log(len(rows))), True
    return empty & (evidence[empty].sum() > LEAST_EVIDENCE / 2), False
