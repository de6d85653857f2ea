"""Labels that determine other columns: a city its region, a status whether a date applies.

The determining column is called the source. A one-hot group is the same thing with a source that
is not written: the name of the member that is set.
"""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Annotated

import msgspec
import numpy as np
import pandas as pd
from msgspec.structs import replace

from squnitary.tables.columns.categories import Categories
from squnitary.tables.columns.column import Column, Values, looked_up
from squnitary.tables.columns.names import unused_name
from squnitary.tables.rules.rule import (
    PROVEN,
    Cases,
    Columns,
    Conditions,
    Draft,
    Names,
    Rule,
    Terms,
    describe_rate,
    exception_rate,
    most_exceptions,
    require_possible,
)

MOST_LABELS = 5000  # of a source
LEAST_EVIDENCE = 25  # nats: chance would hardly give such a rule among a million candidates
_SCREENED_ROWS = 200  # rule out nearly every candidate, before all the rows are compared
_FEW_LABELS = 16  # the circuits learn so few one by one, and need no coarser column to help them
_MOST_UNCOVERED = 0.01  # of a target's cells, whose value no label of the source gives


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    """A target's value at each label of the source, with None where training did not tell.

    In an exception, the target has any other value, as often as its column does.
    """

    target: str
    values: tuple[float | None, ...]
    rate: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0.0


class Lookup(Rule, frozen=True, tag="lookup"):
    """A column of labels, and all that it determines.

    Attributes:
        is_inner: Whether the source is itself determined by a finer one, which then stands for it.
    """

    source: str
    entries: Annotated[tuple[Entry, ...], msgspec.Meta(min_length=1)]
    is_inner: bool = False
    is_arithmetic = False

    @cached_property
    def tables(self) -> Values:
        """For each target, (labels,) values with NaN for None."""
        return {entry.target: np.array(entry.values, float) for entry in self.entries}

    def roles(self) -> tuple[Names, Names, Names]:
        return (self.source,), tuple(self.tables), ()

    def rate(self, target: str) -> float:
        return self.entries[self.targets.index(target)].rate

    def is_sound(self, columns: Columns) -> bool:
        source = columns.get(self.source)
        if not isinstance(source, Categories) or not set(self.tables) <= set(columns):
            return False
        for name, table in self.tables.items():
            target = columns[name]
            positions = range(len(target.labels)) if isinstance(target, Categories) else table
            is_valid = np.isin(table, positions) | np.isnan(table)
            if len(table) != len(source.labels) or not is_valid.all():
                return False
        return True

    def deduce(self, columns: Columns, values: Values) -> Values:
        labels = values[self.source]
        known = np.isfinite(labels)
        allowed, case_of_row = self._open_labels(values)
        result = {}
        for name, table in {self.source: np.arange(allowed.shape[1]), **self.tables}.items():
            first = table[allowed.argmax(axis=1)]
            agreed = np.where((~allowed | (table == first[:, None])).all(axis=1), first, np.nan)
            implied = np.where(known, looked_up(table, labels), agreed[case_of_row])
            result[name] = np.where(np.isnan(values[name]), implied, values[name])
        return result

    def verdicts(self, columns: Columns, values: Values) -> Values:
        allowed, case_of_row = self._open_labels(values)
        labels = values[self.source]
        # All the allowed labels agree with the same targets, so the first can speak for them.
        labels = np.where(np.isfinite(labels), labels, allowed.argmax(axis=1)[case_of_row])
        result = {}
        for name, table in self.tables.items():
            expected = looked_up(table, labels)
            is_silent = np.isnan(expected) | np.isnan(values[name])
            result[name] = np.where(is_silent, np.nan, ~_differ(expected, values[name]))
        return result

    def allowed(self, columns: Columns, values: Values) -> dict[str, Cases]:
        return {self.source: self._open_labels(values)}

    def weigh(self, columns: Columns, values: Values, terms: Terms) -> None:
        allowed, case_of_row = self._open_labels(values)
        if not allowed.all() and not self.is_inner:
            terms.partial[self.source] = columns[self.source].fractions(allowed), case_of_row
        for name, kept in self.verdicts(columns, values).items():
            if self.rate(name) and np.any(kept == 0):
                states, log_factor = columns[name].encode(values[name])
                expected = self._expected_states(columns[name], values[self.source])
                masses = columns[name].masses
                share = looked_up(masses, states, 1)
                share /= 1 - looked_up(masses, expected, 0) + 1e-9
                terms.replace(name, kept == 0, log_factor + np.log(np.minimum(share, 1)))
        super().weigh(columns, values, terms)

    def restrict(self, columns: Columns, conditions: Conditions) -> None:
        start = conditions.get(self.source, np.ones(len(self.entries[0].values), bool))
        allowed = start
        for name, table in self.tables.items():
            if name in conditions:
                is_met = columns[name].meets(table, conditions[name]) | np.isnan(table)
                narrowed = allowed & is_met
                is_possible = narrowed.any() or self.rate(name) >= PROVEN
                require_possible(is_possible, f"no label of {self.source!r} goes with them")
                allowed = narrowed if narrowed.any() else allowed
        if not allowed.all():
            conditions[self.source] = allowed

    def decode(self, columns: Columns, draft: Draft) -> None:
        labels = draft.values[self.source]
        for name, table in self.tables.items():
            draft.settle(name, looked_up(table, labels))
            rows = draft.exceptions(name, self.rate(name))
            rows = rows & ~np.isnan(looked_up(table, labels) + draft.values[name])
            if draft.noise is not None and rows.any():
                column = columns[name]
                # Any state but the expected one, in proportion to its mass.
                skipped = self._expected_states(column, labels[rows]).astype(int)
                ends = column.masses.cumsum()
                width = column.masses[skipped]
                levels = draft.noise(f"{name} instead")[rows] * (1 - width)
                levels += width * (levels >= ends[skipped] - width)
                states = np.searchsorted(ends[:-1], levels, "right")
                draft.values[name][rows] = column.draw(states, draft.noise(name)[rows])

    def describe(self) -> str:
        targets = ", ".join(repr(e.target) + describe_rate(e.rate) for e in self.entries)
        return f"{self.source!r} determines {targets}"

    def _expected_states(self, target: Column, labels: np.ndarray) -> np.ndarray:
        return looked_up(target.encode(self.tables[target.name]).states, labels)

    def _open_labels(self, values: Values) -> Cases:
        """Which labels agree with the targets. A row that has a label of the source allows any.

        A target that would leave no label is passed over, so the earlier ones win.
        """
        is_open = ~np.isfinite(values[self.source])
        cells = np.stack([values[name][is_open] for name in self.tables], axis=1)
        # The first case is that of the rows with a label. NaN would not equal itself.
        cases, inverse = np.unique(np.where(np.isnan(cells), np.inf, cells), False, True, axis=0)
        cases = np.vstack([np.full(len(self.tables), np.inf), cases])
        case_of_row = np.zeros(len(is_open), int)
        case_of_row[is_open] = inverse + 1
        allowed = np.ones((len(cases), len(self.entries[0].values)), bool)
        for table, wanted in zip(self.tables.values(), cases.T, strict=True):
            narrowed = allowed & ~_differ(table, wanted[:, None])
            possible = narrowed.any(axis=1) & (wanted != np.inf)
            allowed[possible] = narrowed[possible]
        return allowed, case_of_row


def as_entry(target: str, table: np.ndarray, rate: float = 0.0) -> Entry:
    """From (labels,) values with NaN for None."""
    return Entry(target, tuple(None if np.isnan(v) else v for v in table.tolist()), rate)


def as_lookups(columns: Columns, entries: dict[str, list[Entry]]) -> list[Lookup]:
    """A rule for each source with entries, the finest first."""
    targets = {entry.target for found in entries.values() for entry in found}
    sources = [c for c in columns.values() if isinstance(c, Categories) and entries.get(c.name)]
    sources.sort(key=lambda source: -len(source.labels))
    return [Lookup(c.name, tuple(entries[c.name]), c.name in targets) for c in sources]


def possible_sources(columns: Columns) -> list[Categories]:
    """The columns that may determine others, the finest first."""
    labelled = [c for c in columns.values() if isinstance(c, Categories) and not c.is_derived]
    sources = [column for column in labelled if 1 < len(column.labels) <= MOST_LABELS]
    return sorted(sources, key=lambda source: -len(source.labels))


def add_group(
    columns: dict[str, Column], values: Values, group: Sequence[str], is_declared: bool
) -> dict[str, list[Entry]]:
    """Add a source for a group of exclusive booleans to the columns and their values."""
    # Where training has a row without any member, that is one more label.
    has_none = np.any(np.sum([values[name] for name in group], axis=0) == 0)
    labels = (*group, "(none)") if has_none else tuple(group)
    name = unused_name(f"one of {group[0]} … {group[-1]}", columns)
    rule = Lookup(name, tuple(map(as_entry, group, np.eye(len(group), len(labels)))))
    values[name] = np.full(len(values[group[0]]), np.nan)
    chosen = values[name] = rule.deduce(columns, values)[name]
    counts = np.bincount(chosen[~np.isnan(chosen)].astype(int), minlength=len(labels))
    counts = tuple(np.maximum(counts, 1).tolist())
    columns[name] = Categories(name, "categorical", labels, counts, is_written=False)
    columns.update({member: columns[member].derived() for member in group})
    # The group is one rule, whose exceptions its members share.
    kept = np.fmin.reduce(list(rule.verdicts(columns, values).values()))
    rate = 0.0 if is_declared else exception_rate(kept) / len(group)
    return {name: [replace(entry, rate=rate) for entry in rule.entries]}


def find_groups(names: Sequence[str], values: Values) -> list[list[str]]:
    """The groups of these boolean columns of which hardly a row has two set."""
    if len(names) < 2:
        return []
    cells = np.stack([values[name] for name in names], axis=1, dtype=np.float32)
    is_set = (cells == 1).astype(np.float32)
    together = is_set.T @ is_set
    by_chance = is_set.T @ ~np.isnan(cells) * np.nanmean(cells, axis=0)
    groups = []
    free = list(range(len(names)))
    while free:
        group = [free.pop(0)]
        for other in free:
            expected = by_chance[group, other].sum()
            # A rare member proves little by itself, but a neighbour is likely to belong.
            is_next = other == group[-1] + 1
            slips = most_exceptions(int(expected)) if is_next else 0
            if (is_next or expected > 10) and together[group, other].sum() <= slips:
                group.append(other)
                if np.all(cells[:, group].sum(axis=1) != 0):
                    break
        if np.triu(by_chance[np.ix_(group, group)], 1).sum() >= LEAST_EVIDENCE / 2:
            groups.append([names[member] for member in group])
            free = [other for other in free if other not in group]
    return groups


def add_entries(
    columns: dict[str, Column],
    values: Values,
    entries: dict[str, list[Entry]],
    declared: Collection[tuple[str, str]],
    searched: Collection[str],
) -> None:
    """Add the `declared` (source, target) to the entries, and any found for a `searched` target.

    A target that needs no variable of its own is marked so in `columns`.
    """
    values = dict(values)
    searched = [n for n in searched if not columns[n].is_derived and columns[n].kind != "constant"]
    first_rows = pd.DataFrame({name: values[name][:_SCREENED_ROWS] for name in searched})
    telling = ((first_rows - first_rows.median()).abs() > 0).sum()
    ranked = possible_sources(columns)
    # The coarsest first, so that a postcode's region agrees with that of its city.
    for place, source in reversed(list(enumerate(ranked))):
        labels = values[source.name]
        # Of two columns that determine each other, the earlier is the source whichever is declared.
        forced = [pair[pair[0] == source.name] for pair in declared if source.name in pair]
        passed = []
        if searched:
            usual = first_rows.groupby(labels[:_SCREENED_ROWS]).transform("median")
            passed = first_rows.columns[((first_rows - usual).abs() > 0).sum() <= telling / 10]
        found = entries.setdefault(source.name, [])
        taken = [column.name for column in ranked[: place + 1]]
        # What a target determines, its source does too.
        inherited = [entry.target for name in forced for entry in entries.get(name, ())]
        for name in dict.fromkeys([*forced, *inherited, *passed]):
            if name in taken or any(name == entry.target for entry in found):
                continue
            entry = _fit_entry(source, labels, name, values[name], name in (*forced, *inherited))
            if entry is None:
                continue
            found.append(entry)
            values[name] = Lookup(source.name, (entry,)).deduce(columns, values)[name]
            helps_the_fit = entries.get(name) or _is_coarser(columns[name], source)
            if None not in entry.values and not helps_the_fit:
                columns[name] = columns[name].derived()


def _fit_entry(
    source: Categories, labels: np.ndarray, name: str, cells: np.ndarray, is_declared: bool
) -> Entry | None:
    """The commonest value at each label, or None if it often varies or may agree by chance."""
    rows = pd.DataFrame({"label": labels, "cell": cells}).dropna()
    commonest = rows.value_counts().index.to_frame(index=False).drop_duplicates("label")
    table = np.full(len(source.labels), np.nan)
    table[commonest.label.to_numpy(int)] = commonest.cell
    kept = rows.cell == table[rows.label.to_numpy(int)]
    if is_declared and kept.all():
        return as_entry(name, table)
    shares = pd.Series(cells).value_counts(normalize=True)
    # The first row of a label sets its value, so only the later ones are evidence.
    later = rows.cell[kept][rows.label[kept].duplicated()]
    evidence = -np.log(later.map(shares)).sum()
    is_covered = shares[shares.index.isin(table)].sum() >= 1 - _MOST_UNCOVERED - 1 / len(cells)
    # Rows with the column's commonest value would agree anyway.
    is_kept = np.sum(~kept) <= most_exceptions(np.sum(later != shares.index[0]))
    if evidence < LEAST_EVIDENCE or not (is_covered and is_kept):
        return None
    return as_entry(name, table, exception_rate(kept.to_numpy(float)))


def _is_coarser(target: Column, source: Categories) -> bool:
    """Whether the target keeps its variable: a region pools the few rows of many cities."""
    is_labelled = isinstance(target, Categories)
    return is_labelled and max(len(target.labels), _FEW_LABELS) < len(source.labels)


def _differ(expected: np.ndarray, found: np.ndarray) -> np.ndarray:
    """NaN differs from nothing. A number may have been through single precision."""
    return np.abs(found - expected) > 2e-7 * np.abs(expected)
