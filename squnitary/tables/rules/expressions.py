"""Sums, products and ages of columns, and the regressions that suggest them."""

from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np

from squnitary.tables.columns.cells import SECONDS
from squnitary.tables.columns.column import Values
from squnitary.tables.rules.rule import Ordered

MOST_COLUMNS = 100  # that are searched
MOST_TERMS = 24
LEAST_ROWS = 20  # beside those of the commonest result
_SEARCHED_ROWS = 1000
_LEAST_GAIN = 0.02  # of what is left of the variance, for the search to take a term
_CLOSE = 0.04  # of the variance, that a relation leaves at most
_TRIMMED = 0.1  # of the rows, which a robust fit leaves out
_WILD = 5  # times the range of the middle 96% of a column, from which a cell is left out
_YEAR_DAYS = 365.2425


class Expression(msgspec.Struct, frozen=True):
    """A function of columns, with a weight for each (column, weight) of `terms`.

    A "sum" is constant + Σ weight · column, and a "product" is constant · Π column^weight. "years"
    counts the whole years from the second column to the first. Its weights turn them into days, and
    its constant is the days of a year, or 0 to go by the calendar.
    """

    operation: Literal["sum", "product", "years"]
    terms: Annotated[tuple[tuple[str, float], ...], msgspec.Meta(min_length=1)]
    constant: float

    def __post_init__(self) -> None:
        if 0 in dict(self.terms).values() or (self.operation == "years" and len(self.terms) != 2):
            raise ValueError("An expression has a weight of zero, or the wrong number of terms")

    @property
    def names(self) -> tuple[str, ...]:
        """Its columns."""
        return tuple(name for name, _ in self.terms)

    def __call__(self, values: Values) -> np.ndarray:
        """The result, which is NaN where a term is a hole or a divisor is zero."""
        with np.errstate(all="ignore"):
            if self.operation == "product":
                result = self.constant * np.prod([values[n] ** w for n, w in self.terms], axis=0)
            elif self.operation == "sum":
                result = self.constant + np.sum([values[n] * w for n, w in self.terms], axis=0)
            else:
                last, first = (np.floor(values[n] * w + 1e-9) for n, w in self.terms)
                by_calendar = (_as_digits(last) - _as_digits(first)) // 10_000
                result = (last - first) // self.constant if self.constant else by_calendar
        return np.where(np.isfinite(result), result, np.nan)

    def solve(self, name: str, result: np.ndarray, values: Values) -> np.ndarray:
        """The value of one column that gives `result`, or NaN. An age k stands for k ± ½."""
        weight = dict(self.terms)[name]
        with np.errstate(all="ignore"):
            if self.operation == "years":
                [(other, to_days)] = [term for term in self.terms if term[0] != name]
                days = (result + 0.5) * (self.constant or _YEAR_DAYS)
                days = days if name == self.names[0] else -days
                return (values[other] * to_days + days) / weight
            is_product = self.operation == "product"
            others = self({**values, name: np.full(len(result), float(is_product))})
            solution = (
                (result / others) ** (1 / weight) if is_product else (result - others) / weight
            )
        return np.where(np.isfinite(solution), solution, np.nan)

    def __str__(self) -> str:
        if self.operation == "years":
            return f"years({self.names[1]!r}, {self.names[0]!r})"
        is_product = self.operation == "product"
        text = ""
        for name, weight in self.terms:
            scaled = f"{name!r} ^ {abs(weight):g}" if is_product else f"{abs(weight):g} * {name!r}"
            sign = ("*/" if is_product else "+-")[weight < 0]
            text += f" {sign} {repr(name) if abs(weight) == 1 else scaled}"
        is_plain = self.constant == is_product and self.terms[0][1] > 0
        return text[3:] if is_plain else f"{self.constant:g}{text}"


class Relation(NamedTuple):
    """A close regression of a target on other columns, or for a product of their logarithms.

    Attributes:
        clarity: The least that a term adds to all the others, in spreads of the residual.
    """

    operation: Literal["sum", "product"]
    target: str
    weights: dict[str, float]
    clarity: float


def find_relations(columns: Ordered, values: Values) -> list[Relation]:
    """The close regressions among the first `MOST_COLUMNS` columns, the products first."""
    relations = []
    for operation in ("product", "sum"):
        names = [n for n in columns if operation == "sum" or columns[n].kind not in SECONDS]
        names = names[:MOST_COLUMNS]
        if len(names) < 2:
            continue
        stride = -(-len(values[names[0]]) // _SEARCHED_ROWS)
        cells = np.stack([columns[n].ordinary(values[n][::stride]) for n in names], axis=1)
        if operation == "product":
            cells = np.log(np.abs(np.where(cells == 0, np.nan, cells)))
        cells = np.apply_along_axis(_without_wild, 0, cells)
        for target, name in enumerate(names):
            for chosen, weights, clarity in _close_fits(cells, target):
                named = dict(zip([names[place] for place in chosen], weights.tolist(), strict=True))
                relations.append(Relation(operation, name, named, clarity))
    return relations


def _without_wild(cells: np.ndarray) -> np.ndarray:
    """One column, centred and without the cells that would decide a regression by themselves."""
    if np.isnan(cells).all():
        return cells
    low, middle, high = np.nanquantile(cells, [0.02, 0.5, 0.98])
    is_wild = (np.abs(cells - middle) > _WILD * (high - low)) & (high > low)
    return np.where(is_wild, np.nan, cells - middle)


def _close_fits(cells: np.ndarray, target: int) -> Iterator[tuple[list[int], np.ndarray, float]]:
    """(columns, weights, clarity) that give nearly the target, with more columns each time.

    This is forward selection, on the rows that have the chosen columns. Each step is tried with all
    those rows, and again without the worst, so that a few slips hide no relation.
    """
    scales = np.nanmax(np.abs(cells), axis=0, initial=1e-300)
    chosen: list[int] = []
    while True:
        block = cells[~np.isnan(cells[:, [target, *chosen]]).any(axis=1)] / scales
        if len(block) < LEAST_ROWS + len(chosen):
            return
        rest = _residuals(block, chosen)
        errors = rest[:, target]
        cutoff = np.quantile(np.abs(errors), 1 - _TRIMMED)
        for rows in (block, block[np.abs(errors) <= cutoff]) if chosen else ():
            terms = rows[:, chosen] - rows[:, chosen].mean(axis=0)
            inverse = np.linalg.pinv(terms.T @ terms, 1e-14, hermitian=True)
            weights = inverse @ (terms.T @ rows[:, target])
            left = np.var(rows[:, target] - terms @ weights)
            if left < _CLOSE * rows[:, target].var():
                # A term's part that the others do not have has the variance 1 / (rows · inverse).
                unique = np.abs(weights) / np.sqrt(len(rows) * np.diag(inverse) + 1e-300)
                clarity = unique.min() / np.sqrt(left + 1e-300)
                yield list(chosen), weights * scales[target] / scales[chosen], clarity
        squares = np.sum(rest**2, axis=0)
        both = np.array([errors, errors.clip(-cutoff, cutoff)])
        gains = (both @ rest) ** 2 / (squares * np.sum(both**2, axis=1, keepdims=True) + 1e-300)
        gains = gains.max(axis=0)
        gains[[target, *chosen]] = 0
        is_exact = squares[target] < 1e-20
        if is_exact or len(chosen) == MOST_TERMS or gains.max() < _LEAST_GAIN + 4 / len(block):
            return
        chosen.append(int(gains.argmax()))


def _residuals(block: np.ndarray, chosen: list[int]) -> np.ndarray:
    """Of each column on a constant and the chosen ones, in its own rows. 0 at holes."""
    terms = np.c_[np.ones(len(block)), block[:, chosen] - block[:, chosen].mean(axis=0)]
    count = terms.shape[1]
    is_known = ~np.isnan(block)
    products = (terms[:, :, None] * terms[:, None]).reshape(len(block), -1)
    grams = (is_known.T @ products).reshape(-1, count, count)
    # The ridge is for a column with too few cells.
    grams = grams * (1 + 1e-13 * np.eye(count)) + 1e-30 * np.eye(count)
    slopes = np.linalg.solve(grams, (np.nan_to_num(block).T @ terms)[..., None])[..., 0]
    return np.nan_to_num(block - terms @ slopes.T)


def _as_digits(days: np.ndarray) -> np.ndarray:
    """Days since 1970 as numbers like YYYYMMDD, whose difference starts with the age."""
    dates = np.nan_to_num(days).astype(int).astype("datetime64[D]")
    months = dates.astype("datetime64[M]")
    year, month = np.divmod(months.astype(int), 12)
    return np.where(
        np.isnan(days), np.nan, 10_000 * year + 100 * month + (dates - months).astype(int)
    )
