"""From a data frame to a `TableModel`: columns, tree, search, and the final mixture."""

import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from squnitary._checks import require_integer
from squnitary.models import Mixture
from squnitary.regions import chow_liu
from squnitary.tables.columns.inference import infer_columns
from squnitary.tables.columns.kinds import Categories, Column, Ignored, Numbers
from squnitary.tables.columns.names import with_text_names
from squnitary.tables.fitting import padding
from squnitary.tables.fitting.components import ComponentSteps
from squnitary.tables.fitting.margins import with_margins
from squnitary.tables.fitting.mixtures import Candidate, Setting, Trainer
from squnitary.tables.fitting.rows import Rows
from squnitary.tables.fitting.search import WIDTHS, WORK, Search, row_work
from squnitary.tables.model.calibration import calibrate
from squnitary.tables.model.evidence import Evidence, variables
from squnitary.tables.model.summary import describe_columns
from squnitary.tables.model.table import TableModel
from squnitary.tables.notes import note

MAX_WIDTH = 16
MAX_COMPONENTS = 256
MAX_EPOCHS = 10**6
_LEAST_ROWS = 10  # with fewer, the columns are taken to be independent
_VALIDATION_ROWS = 2000
_SMALL_CELLS = 20_000  # a smaller table is not worth a second program for its complete rows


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

    rng = np.random.default_rng(seed)
    evidence = _nonempty_rows(columns, frame)
    evidence = evidence[rng.permutation(len(evidence))]
    if epochs is None:
        # More rows than this would use up the work before the search had begun.
        evidence = evidence[: max(5000, int(WORK / 80 / row_work(evidence.states, False)))]
    rows = Rows(variables(columns), evidence.states)
    widths = (width,) if width else WIDTHS
    trainer = _make_trainer(rows, max(widths), rng)
    independent = trainer.independent(rows)

    if len(rows) < _LEAST_ROWS or len(rows.columns) == 1:
        if len(rows.columns) > 1:
            note(f"With fewer than {_LEAST_ROWS} rows, the columns are taken to be independent.")
        return TableModel(columns, _merge(trainer, 1, [(independent, 1.0)]))
    if epochs == 0:
        start = trainer.fit(rows, Setting(widths[0], components or 1, "heavy"), 0)
        parts = [(start, len(rows)), (independent, 1.0)]
        margins = [column.masses for column in rows.columns]
        return TableModel(columns, with_margins(_merge(trainer, widths[0], parts), margins))

    if validation is None:
        count = min(len(rows) // 5, _VALIDATION_ROWS)
        held_out = evidence[:count]
        train = Rows(rows.columns, rows.states[count:])
    else:
        held_out = _nonempty_rows(columns, with_text_names(validation))
        train = rows

    def report(setting: Setting, scores: np.ndarray) -> None:
        say(f"  {setting!s:<32} {scores.mean() + held_out.log_factor.mean():10.3f}")

    say("Circuits, and their log-likelihood for a validation row")
    search = Search(trainer, train, held_out.states, widths, components, epochs, report)
    search.run()
    mixture, calibration = _blend(search, independent, rows, seed, say)
    return TableModel(columns, mixture, calibration=calibration)


def _blend(
    search: Search, independent: Candidate, rows: Rows, seed: int, say: Callable[[str], None]
) -> tuple[Mixture, tuple[float, ...] | None]:
    """The mixture of the useful candidates, trained on all `rows`, and its calibration."""
    trainer = search.trainer
    weights, independent_weight = search.blend(independent)
    validated = []
    refitted = []
    for setting, weight in weights.items():
        say(f"Keeping {setting}: share {weight:.3f}")
        candidate = search.tried[setting][0]
        validated.append((candidate, weight))
        if len(search.train) < len(rows):
            candidate = trainer.refit(candidate, rows, setting, search.steps(setting))
        refitted.append((candidate, weight))
    width = max(setting.width for setting in weights)
    # Only the candidates from before the refit have not seen the validation rows.
    before_refit = _merge(trainer, width, [*validated, (independent, independent_weight)])
    padded = padding.pad_mixture(before_refit)
    calibration = calibrate(padded, rows.columns, search.validation, seed)
    return _merge(trainer, width, [*refitted, (independent, independent_weight)]), calibration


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


def _merge(trainer: Trainer, width: int, parts: list[tuple[Candidate, float]]) -> Mixture:
    """Weighted candidates as one mixture on one circuit, so that each query compiles once."""
    circuit = trainer.circuit(width)
    components = [padding.trim(model, circuit) for part, _ in parts for model in part.components]
    return Mixture(
        components, np.concatenate([part.probabilities * weight for part, weight in parts])
    )
