"""From a data frame to a `TableModel`: columns, tree, search, and the final mixture."""

import dataclasses
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from squnitary._checks import require_integer
from squnitary.circuit import Circuit
from squnitary.models import Mixture
from squnitary.regions import chow_liu
from squnitary.tables.columns.inference import infer_columns
from squnitary.tables.columns.kinds import Categories, Column, Ignored, Numbers
from squnitary.tables.columns.names import with_text_names
from squnitary.tables.fitting import normals, padding
from squnitary.tables.fitting.components import ComponentSteps
from squnitary.tables.fitting.margins import with_margins
from squnitary.tables.fitting.mixtures import Setting, Trainer
from squnitary.tables.fitting.normals import MAX_COMPONENTS, ClusterSearch
from squnitary.tables.fitting.rows import Rows
from squnitary.tables.fitting.search import WIDTHS, WORK, Search, row_work
from squnitary.tables.fitting.trials import Trials
from squnitary.tables.model.calibration import calibrate
from squnitary.tables.model.evidence import Evidence, variables
from squnitary.tables.model.fits import Fits
from squnitary.tables.model.inquiry import Padded
from squnitary.tables.model.summary import describe_columns
from squnitary.tables.model.table import TableModel
from squnitary.tables.model.tallies import tally
from squnitary.tables.notes import note

MAX_WIDTH = 16
MAX_EPOCHS = 10**6
_LEAST_ROWS = 10  # with fewer, the columns are taken to be independent
_VALIDATION_ROWS = 2000
_SMALL_CELLS = 20_000  # a smaller table is not worth a second program for its complete rows


class _Options(NamedTuple):
    width: int | None
    components: int | None
    epochs: int | None
    seed: int
    say: Callable[[str], None]


def fit_table(
    frame: pd.DataFrame,
    *,
    validation: pd.DataFrame | None = None,
    types: Mapping[str, str] | None = None,
    drop: Collection[str] = (),
    bounds: Mapping[str, Any] | None = None,
    at_most: Collection[tuple[str, str]] = (),
    width: int | None = None,
    components: int | None = None,
    epochs: int | None = None,
    seed: int = 0,
    progress: bool = False,
) -> TableModel:
    """Learn a table.

    Args:
        frame: The training rows.
        validation: Rows on which to choose the settings. None holds out some of `frame`.
        seed: Fixes the split, the start and the order of the rows.
        progress: Print the columns and each setting tried to standard error.

    The other arguments are those of `DensityEstimator`.

    Raises:
        ValueError: An option is out of range, a cell does not fit its column, or no column varies.
    """
    if width is not None:
        require_integer("width", width, 1, MAX_WIDTH)
    if components is not None:
        require_integer("components", components, 1, MAX_COMPONENTS)
    if epochs is not None:
        require_integer("epochs", epochs, 0, MAX_EPOCHS)

    def say(text: str) -> None:
        if progress:
            print(text, file=sys.stderr, flush=True)

    frame = with_text_names(frame)
    columns = infer_columns(frame, types or {}, drop, bounds, at_most)
    _report_columns(columns, len(frame))
    say(f"{len(frame):,} rows\n{describe_columns(columns)}")

    held_out = None if validation is None else _nonempty_rows(columns, with_text_names(validation))
    options = _Options(width, components, epochs, seed, say)
    model = _learn(columns, _nonempty_rows(columns, frame), held_out, options)
    return dataclasses.replace(model, tallies=tally(columns, frame))


def _learn(
    columns: tuple[Column, ...], evidence: Evidence, validation: Evidence | None, options: _Options
) -> TableModel:
    width, components, epochs, seed, say = options
    rng = np.random.default_rng(seed)
    evidence = evidence[rng.permutation(len(evidence))]
    rows = Rows(variables(columns), evidence.states)
    is_tiny = len(rows) < _LEAST_ROWS or len(rows.columns) == 1
    by_clusters = normals.suits(rows) and epochs != 0 and not is_tiny
    if by_clusters or epochs is None:
        evidence = evidence[: _most_rows(rows, by_clusters)]
        rows = Rows(rows.columns, evidence.states)
    widths = (width,) if width else ((normals.WIDTH,) if by_clusters else WIDTHS)
    trainer = _make_trainer(rows, max(widths), rng)
    independent = trainer.independent(rows, "float32" if by_clusters else "complex64")

    if is_tiny:
        if len(rows.columns) > 1:
            note(f"With fewer than {_LEAST_ROWS} rows, the columns are taken to be independent.")
        return TableModel(columns, _as_mixture(independent, trainer.circuit(1)))
    if epochs == 0:
        start = trainer.fit(rows, Setting(widths[0], components or 1, "heavy"), 0)
        blend = _blended([(start, len(rows)), (independent, 1.0)])
        mixture = _as_mixture(blend, trainer.circuit(widths[0]))
        return TableModel(columns, with_margins(mixture, [c.masses for c in rows.columns]))

    if validation is None:
        count = min(len(rows) // 5, _VALIDATION_ROWS)
        trials = Trials(Rows(rows.columns, rows.states[count:]), evidence[:count], say)
    else:
        trials = Trials(rows, validation, say)
    if by_clusters:
        search = ClusterSearch(trainer, trials, components, epochs)
    else:
        search = Search(trainer, trials, widths, components, epochs)
    say("Circuits, and their log-likelihood for a validation row")
    search.run()
    return _final_model(columns, search, independent, rows, seed)


def _final_model(
    columns: tuple[Column, ...],
    search: Search | ClusterSearch,
    independent: Padded,
    rows: Rows,
    seed: int,
) -> TableModel:
    """The blend of the settings that a finished search found useful, fitted to all `rows`."""
    trials: Trials[Any] = search.trials
    shares: dict[Any, float] = trials.blend(search.most_components)
    # More than one row's worth would weaken every relation in the draws.
    independent_share = 1 / len(rows)
    # Only the mixtures that were tried have not seen the validation rows.
    validated = [(trials.mixtures[setting], share) for setting, share in shares.items()]
    blend = _blended([*validated, (independent, independent_share)])
    calibration = calibrate(blend, rows.columns, trials.validation.states, seed)
    parts = []
    sizes = []
    for setting, share in shares.items():
        trials.say(f"Keeping {setting}: share {share:.3f}")
        fits = search.fits(setting, share, rows)
        parts += [(fit, share / len(fits)) for fit in fits]
        sizes.append(tuple(len(fit.components) for fit in fits))
    blend = _blended([*parts, (independent, independent_share)])
    mixture = _as_mixture(blend, search.trainer.circuit(search.width(shares)))
    return TableModel(
        columns, mixture, calibration=calibration, fits=Fits(len(rows), (*sizes, (1,)))
    )


def _most_rows(rows: Rows, by_clusters: bool) -> int:
    """More would use up the work before the search had begun."""
    if by_clusters:
        return normals.most_rows(rows)
    return max(5000, int(WORK / 80 / row_work(rows.states, False)))


def _report_columns(columns: tuple[Column, ...], row_count: int) -> None:
    """Note sentinels, and columns without a variable. Raises a ValueError if none has one."""
    if not variables(columns):
        # scikit-learn's checks look for the words "1 sample".
        samples = "1 sample" if row_count == 1 else f"{row_count:,} samples"
        raise ValueError(
            f"There is nothing to learn from {samples}: "
            "every column is constant, empty, an identifier or dropped."
        )
    for column in columns:
        if column.kind == "constant":
            note(f"Column {column.name!r} is constant: it only holds {column.describe()}.")
        elif isinstance(column, Ignored) and column.kind != "dropped":
            note(f"Column {column.name!r} is {column.describe()}.")
        elif isinstance(column, Numbers) and column.sentinels:
            far = " and ".join(column.sentinel_texts())
            note(f"Column {column.name!r} holds {far}, far from the rest and so never averaged.")


def _nonempty_rows(columns: tuple[Column, ...], frame: pd.DataFrame) -> Evidence:
    evidence = Evidence.of_rows(columns, frame)
    evidence = evidence[~np.isnan(evidence.states).all(axis=1)]
    if not len(evidence):
        raise ValueError("The validation rows hold no value that the model could be scored on.")
    return evidence


def _make_trainer(rows: Rows, width: int, rng: np.random.Generator) -> Trainer:
    unordered = [v for v, column in enumerate(rows.columns) if isinstance(column, Categories)]
    graph = chow_liu(rows.states, categorical=unordered)
    states = tuple(column.states for column in rows.columns)
    incomplete = np.isnan(rows.states).any(axis=1).mean()
    masked = incomplete > (0 if rows.states.size < _SMALL_CELLS else 0.5)
    return Trainer(graph, states, width, ComponentSteps(bool(masked)), rng)


def _blended(parts: list[tuple[Padded, float]]) -> Padded:
    components = [component for part, _ in parts for component in part.components]
    return Padded(components, np.concatenate([part.probabilities * share for part, share in parts]))


def _as_mixture(padded: Padded, circuit: Circuit) -> Mixture:
    """With one circuit for all the components, so that each query compiles once."""
    return Mixture(
        [padding.trim(model, circuit) for model in padded.components], padded.probabilities
    )
