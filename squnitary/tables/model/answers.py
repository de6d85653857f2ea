"""The distribution of each hole given the rest of its row: best guesses, intervals and queries.

A column that is one variable, or follows from one label, has an exact posterior. One that rules
link to others is summarised from the draws that `sample` would give.
"""

from collections.abc import Iterator

import numpy as np

from squnitary.tables.columns.categories import Categories
from squnitary.tables.columns.column import UNSEEN, Column, Values
from squnitary.tables.model import drawing, inquiry
from squnitary.tables.model.conditions import Given
from squnitary.tables.model.marginals import Draws, Marginal, Shares, from_draws, from_states
from squnitary.tables.rules import decoding
from squnitary.tables.rules.formulas import Formula
from squnitary.tables.rules.lookups import Lookup
from squnitary.tables.rules.orders import Order
from squnitary.tables.rules.rule import Conditions
from squnitary.tables.rules.schema import Schema

_QUERY_DRAWS = 10_000
_TRIAL_DRAWS = 1000
_LEAST_ACCEPTED = 0.95  # of the draws. With fewer, rejection may have moved the other columns too


class Answers(drawing.Drawer):
    """Summarises what `Drawer` draws from."""

    def best_guesses(self, given: Given, method: str) -> Values:
        """Each hole's likeliest label, mean or median, as far as the rules allow."""
        schema = self.schema
        # A label that training did not have is guessed too, for the columns that follow from it.
        values = {
            name: np.where(cells == UNSEEN, np.nan, cells) for name, cells in given.known.items()
        }
        in_lookups = {
            name for rule in schema.of_kind(Lookup) for name in (rule.source, *rule.targets)
        }
        # A region is known better than a city, so it is guessed first, and the city within it.
        turns = [column for column in schema.variables if column.name not in schema.linked]
        turns.sort(key=lambda column: column.states)
        for rows, probs in self._posteriors(given):
            some = {name: cells[rows] for name, cells in values.items()}
            for column in turns:
                holes = np.isnan(some[column.name])
                if not holes.any():
                    continue
                known = {name: given.known[name][rows[holes]] for name in in_lookups}
                marginal = _marginal(schema, column, probs[holes], known, {})
                for rule in schema.rules if isinstance(marginal, Shares) else ():
                    if column.name in rule.inputs:
                        for allowed, case_of_row in rule.allowed(schema.modelled, some).values():
                            marginal = marginal.among(allowed[case_of_row[holes]])  # pyright: ignore
                some[column.name][holes] = marginal.guess(method)
                for rule in schema.of_kind(Lookup) if column.name in in_lookups else ():
                    some |= rule.deduce(schema.modelled, some)
            for name in values:
                values[name][rows] = some[name]
        for rows, drawn, faults in self._draws(given):
            guessed = drawing.some_rows(given._replace(known=values), rows)
            for name, cells in _linked_guesses(schema, guessed, drawn, faults, method).items():
                values[name][rows] = cells
        for name, column in schema.modelled.items():
            if column.kind == "constant":
                values[name] = np.nan_to_num(values[name])
        for name, blank in schema.blanks.items():
            values[name][values[blank.flag] == 1] = np.nan
        return values

    def certainties(self, given: Given, level: float) -> Values:
        """For each column: (rows, 2) intervals, or (rows, 1) its best label's probability.

        Only the rows with a hole in that column are meaningful.
        """
        schema = self.schema
        results = {}
        for name, column in schema.modelled.items():
            is_labelled = isinstance(column, Categories)
            cells = given.known[name][:, None]
            results[name] = np.ones_like(cells) if is_labelled else cells.repeat(2, axis=1)
        for rows, probs in self._posteriors(given):
            for name, column in schema.modelled.items():
                holes = np.isnan(given.observed[name][rows])
                if holes.any() and name not in schema.linked and column.kind != "constant":
                    known = {other: cells[rows[holes]] for other, cells in given.known.items()}
                    marginal = _marginal(schema, column, probs[holes], known, {})
                    results[name][rows[holes]] = marginal.certainty(level)
        for rows, drawn, _ in self._draws(given):
            for name, column in schema.linked.items():
                holes = np.isnan(given.known[name][rows])
                results[name][rows[holes]] = Draws(column, drawn[name][holes]).certainty(level)
        return results

    def marginal_given(self, given: Given, column: Column) -> Marginal:
        """The distribution of one column in one given row."""
        schema = self.schema
        name = column.name
        needs_draws = name in schema.linked
        if not needs_draws and any(rule.is_arithmetic for rule in schema.rules):
            needs_draws = self.sample(given, _TRIAL_DRAWS, 0, [name])[1] < _LEAST_ACCEPTED
        if needs_draws:
            return from_draws(column, self.sample(given, _QUERY_DRAWS, 0, [name])[0][name])
        if column.kind == "constant":
            return from_states(column, np.ones((1, 1)))
        return _marginal(
            schema,
            column,
            inquiry.posterior(self.mixture, given.evidence),
            given.known,
            given.conditions,
        )

    def _posteriors(self, given: Given) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Runs of the rows with a hole that is not linked, and their posteriors."""
        schema = self.schema
        names = [
            n for n, c in schema.modelled.items() if n not in schema.linked and c.kind != "constant"
        ]
        holes = [
            np.isnan(given.observed[n] if schema.modelled[n].is_written else given.known[n])
            for n in names
        ]
        rows = np.flatnonzero(np.any(holes, axis=0))
        for places, probs in inquiry.posteriors(self.mixture, given.evidence[rows]):
            yield rows[places], probs

    def _draws(self, given: Given) -> Iterator[tuple[np.ndarray, Values, np.ndarray]]:
        """Runs of the rows with an open linked cell, their draws (NaN if rejected) and faults."""
        schema = self.schema
        holes = []
        for name in (name for name, column in schema.linked.items() if column.is_written):
            applies = given.known[schema.blanks[name].flag] != 1 if name in schema.blanks else True
            holes.append(np.isnan(given.known[name]) & applies)
        open_rows = np.flatnonzero(np.any(holes, axis=0))
        seeds = drawing.row_seeds(given.observed, 0)
        for start in range(0, len(open_rows), drawing.CHUNK_ROWS):
            rows = open_rows[start : start + drawing.CHUNK_ROWS]
            some = drawing.some_rows(given, rows)
            values, faults = self.draw(some, seeds[rows], drawing.DRAWS)
            is_kept = decoding.accepted(faults)
            yield rows, {n: np.where(is_kept, cells, np.nan) for n, cells in values.items()}, faults


def _marginal(
    schema: Schema, column: Column, probs: np.ndarray, known: Values, conditions: Conditions
) -> Marginal:
    """Of a column that is not linked, from (rows, variables, most states) posteriors."""
    condition = conditions.get(column.name)
    place = schema.places.get(column.name)
    alone = column.masses[None] if place is None else probs[:, place, : column.states]
    result = from_states(column, alone, condition)
    rules = [rule for rule in schema.of_kind(Lookup) if column.name in rule.targets]
    if not rules or not isinstance(result, Shares):
        return result
    source = schema.modelled[rules[0].source]  # the finest
    of_source = _marginal(schema, source, probs, known, conditions)
    assert isinstance(of_source, Shares)
    for allowed, case_of_row in rules[0].allowed(schema.modelled, known).values():
        of_source = of_source.given(known[source.name]).among(allowed[case_of_row])
    result = result.through(of_source, rules[0].tables[column.name], rules[0].rate(column.name))
    return result if condition is None else result.among(condition)


def _linked_guesses(
    schema: Schema, given: Given, drawn: Values, faults: np.ndarray, method: str
) -> Values:
    """The guesses of the linked columns, from their draws.

    The mean of a product is not the product of the means, so a formula's target follows from the
    guesses of its inputs. Where that breaks another rule, the draw nearest to the guesses is taken.
    """
    exact = {name for rule in schema.of_kind(Formula) for name in rule.members}
    guesses = {}
    distances = np.zeros(next(iter(drawn.values())).shape)
    for name, column in schema.linked.items():
        if column.is_written:
            marginal = Draws(column, drawn[name])
            guess = marginal.guess(method)
            guesses[name] = column.on_steps(guess) if name in exact else guess
            spread = marginal.sd()[:, None] + 1e-9 * np.abs(guess[:, None]) + 1e-300
            distances += np.nan_to_num(((drawn[name] - guess[:, None]) / spread).clip(-99, 99) ** 2)
    draft = drawing.new_draft(given, drawn.keys(), 1, guesses, None)
    decoding.decode(schema, draft, {})
    excess = decoding.faults(schema, draft, {}) - faults.min(axis=1)
    is_faulty = excess > decoding.OFF_STEP // 2
    is_rejected = ~decoding.accepted(faults)
    nearest = np.arange(len(distances)), np.where(is_rejected, np.inf, distances).argmin(axis=1)
    # A column that is in no formula or order keeps its guess.
    bound = exact | {name for rule in schema.of_kind(Order) for name in rule.members}
    return {
        name: np.where(is_faulty & (name in bound), drawn[name][nearest], draft.values[name])
        for name in guesses
    }
