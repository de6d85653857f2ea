"""From a data frame to a `TableModel`: columns, tree, search, and the final mixture."""

import sys
from collections.abc import Callable, Collection, Mapping
from numbers import Integral

import numpy as np
import pandas as pd

from squnitary.models import Mixture
from squnitary.regions import chow_liu
from squnitary.tables.columns.inference import infer_columns
from squnitary.tables.columns.kinds import Categories, Column, Ignored
from squnitary.tables.files.reading import with_text_names
from squnitary.tables.fitting import padding
from squnitary.tables.fitting.kernels import Kernels
from squnitary.tables.fitting.mixtures import Candidate, Setting, Trainer
from squnitary.tables.fitting.rows import Rows
from squnitary.tables.fitting.search import WIDTHS, WORK, Search, row_work
from squnitary.tables.model.calibration import calibrate
from squnitary.tables.model.evidence import Evidence, variables
from squnitary.tables.model.summary import describe_columns
from squnitary.tables.model.table import TableModel
from squnitary.tables.notes import note

MAX_WIDTH, MAX_COMPONENTS = 16, 256
_LEAST_ROWS = 10  # with fewer, the columns are taken to be independent
_VALIDATION_ROWS = 2000
_SMALL_CELLS = 20_000  # a smaller table is not worth a second program for its complete rows


def fit_table(
    frame: pd.DataFrame,
    *,
    validation: pd.DataFrame | None = None,
    types: Mapping[str, str] | None = None,
    drop: Collection[str] = (),
    width: int | None = None,
    components: int | None = None,
    epochs: int | None = None,
    seed: int = 0,
    progress: bool = False,
) -> TableModel:
    """Learn a table. The options are those of `DensityEstimator`."""
    _require_count("width", width, 1, MAX_WIDTH)
    _require_count("components", components, 1, MAX_COMPONENTS)
    _require_count("epochs", epochs, 0, 10**6)
    say = (lambda text: print(text, file=sys.stderr, flush=True)) if progress else lambda _: None
    frame, rng = with_text_names(frame), np.random.default_rng(seed)
    columns = _columns(frame, types or {}, drop)
    say(f"{len(frame):,} rows\n{describe_columns(columns)}")

    evidence = _informative(columns, frame)
    evidence = evidence[rng.permutation(len(evidence))]
    if epochs is None:  # more rows than this would use up the work before the search had begun
        evidence = evidence[: max(5000, int(WORK / 80 / row_work(evidence.states, False)))]
    rows = Rows(variables(columns), evidence.states)
    widths = (width,) if width else WIDTHS
    trainer = _trainer(rows, max(widths), rng)
    independent = trainer.independent(rows)
    if len(rows) < _LEAST_ROWS or len(rows.columns) == 1:
        if len(rows.columns) > 1:
            note(f"With fewer than {_LEAST_ROWS} rows, the columns are taken to be independent.")
        return TableModel(columns, _mixture(trainer, 1, [(independent, 1.0)]))
    if epochs == 0:
        start = trainer.fit(rows, Setting(widths[0], components or 1, "heavy"), 0)
        parts = [(start, len(rows)), (independent, 1.0)]
        return TableModel(columns, _mixture(trainer, widths[0], parts))

    if validation is None:
        count = min(len(rows) // 5, _VALIDATION_ROWS)
        held_out, train = evidence[:count], Rows(rows.columns, rows.states[count:])
    else:
        held_out, train = _informative(columns, with_text_names(validation)), rows
    say("Circuits, and their log-likelihood for a validation row")
    report = _reporter(say, held_out.log_factor.mean())
    search = Search(trainer, train, held_out.states, widths, components, epochs, report)
    search.run()
    shares, rest = search.blend(independent)
    parts = []
    for setting, share in shares.items():
        say(f"Keeping {setting}: share {share:.3f}")
        candidate = search.tried[setting][0]
        if len(train) < len(rows):
            candidate = trainer.refit(candidate, rows, setting, search.steps(setting))
        parts.append((candidate, share))
    widest = max(setting.width for setting in shares)
    # The candidates from before the refit have not seen the validation rows.
    unseen = [(search.tried[setting][0], share) for setting, share in shares.items()]
    blend = _mixture(trainer, widest, [*unseen, (independent, rest)])
    levels = calibrate(padding.pad_mixture(blend), rows.columns, held_out.states, seed)
    mixture = _mixture(trainer, widest, [*parts, (independent, rest)])
    return TableModel(columns, mixture, calibration=levels)


def _require_count(name: str, value: int | None, least: int, most: int) -> None:
    if value is not None and not (isinstance(value, Integral) and least <= value <= most):
        raise ValueError(f"{name} must be an integer from {least} to {most:,}, not {value!r}.")


def _columns(
    frame: pd.DataFrame, types: Mapping[str, str], drop: Collection[str]
) -> tuple[Column, ...]:
    columns = infer_columns(frame, types, drop)
    if not variables(columns):
        raise ValueError(
            f"There is nothing to learn from {len(frame):,} sample{'s' * (len(frame) != 1)}: "
            "every column is constant, empty, an identifier or dropped."
        )
    for column in columns:
        if column.kind == "constant":
            note(f"Column {column.name!r} is constant: it only holds {column.describe()}.")
        elif isinstance(column, Ignored) and column.kind != "dropped":
            note(f"Column {column.name!r} is {column.describe()}.")
    return columns


def _informative(columns: tuple[Column, ...], frame: pd.DataFrame) -> Evidence:
    evidence = Evidence.of_rows(columns, frame)
    evidence = evidence[~np.isnan(evidence.states).all(axis=1)]
    if not len(evidence):
        raise ValueError("The validation rows hold no value that the model could be scored on.")
    return evidence


def _trainer(rows: Rows, width: int, rng: np.random.Generator) -> Trainer:
    unordered = [v for v, column in enumerate(rows.columns) if isinstance(column, Categories)]
    graph = chow_liu(rows.states, categorical=unordered)
    states = tuple(column.states for column in rows.columns)
    incomplete = np.isnan(rows.states).any(axis=1).mean()
    masked = incomplete > (0 if rows.states.size < _SMALL_CELLS else 0.5)
    return Trainer(graph, states, width, Kernels(bool(masked)), rng)


def _reporter(say: Callable[[str], None], offset: float) -> Callable[[Setting, np.ndarray], None]:
    return lambda setting, scores: say(f"  {setting!s:<32} {scores.mean() + offset:10.3f}")


def _mixture(trainer: Trainer, width: int, parts: list[tuple[Candidate, float]]) -> Mixture:
    """All components on one circuit, so that each query compiles once."""
    circuit = trainer.circuit(width)
    components = [padding.trim(model, circuit) for part, _ in parts for model in part.components]
    return Mixture(components, np.concatenate([part.shares * share for part, share in parts]))
