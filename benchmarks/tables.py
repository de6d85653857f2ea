"""Tables with default settings: binary likelihoods, imputation, continuous likelihoods, fit time.

    python benchmarks/tables.py FOLDER [--only nltcs penguins] [--parts binary] [-o results.jsonl]

FOLDER holds the binary sets, as NAME.npz or as [datasets/]NAME/NAME.SPLIT.data. The mixed tables
are read from the packages of the `benchmarks` extra. Each result is a line of JSON, printed and
appended to the output when its set is done. Sets that the output already holds are skipped, so a
run can be stopped and resumed.
"""

import argparse
import functools
import importlib.metadata
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import norm
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer, SimpleImputer
from sklearn.mixture import GaussianMixture

import squnitary as sq

Result = dict[str, Any]

LEARNSPN = {
    "nltcs": 6.11,
    "plants": 12.98,
    "jester": 53.48,
    "baudio": 40.50,
    "bnetflix": 57.33,
    "dna": 82.52,
}
# The measurements of each table, with the step they were rounded to.
CONTINUOUS = {
    "penguins": {
        "bill_length_mm": 0.1,
        "bill_depth_mm": 0.1,
        "flipper_length_mm": 1,
        "body_mass_g": 25,
    },
    "mpg": {"displ": 0.1, "cty": 1, "hwy": 1},
    "midwest": {
        "area": 0.001,
        **dict.fromkeys(("popdensity", "percwhite", "perchsd", "percollege"), 0),
        **dict.fromkeys(("percprof", "percbelowpoverty"), 0),
    },
    "txhousing": {"sales": 1, "volume": 1, "median": 100, "listings": 1, "inventory": 0.1},
    "diamonds": {"carat": 0.01, "depth": 0.1, "price": 1, "x": 0.01, "y": 0.01, "z": 0.01},
    "fair": {},
}
MOST_ROWS = 10_000  # KNNImputer's time grows with the square of the rows
HOLES = 0.2  # the fraction of the cells that is removed
LEVEL = 0.9  # of the intervals


def read_binary(folder: Path, name: str) -> list[np.ndarray]:
    """The training, validation and test rows of a binary set."""
    splits = ("train", "valid", "test")
    if (folder / f"{name}.npz").exists():
        with np.load(folder / f"{name}.npz") as archive:
            return [archive[split] for split in splits]
    for home in (folder / name, folder / "datasets" / name):
        if home.is_dir():
            return [np.loadtxt(home / f"{name}.{s}.data", "uint8", delimiter=",") for s in splits]
    raise SystemExit(f"{folder} holds neither {name}.npz nor {name}/{name}.train.data.")


def read_mixed(name: str, rows: int = MOST_ROWS) -> pd.DataFrame:
    """A table with its rows shuffled. The package is located, but not imported."""
    path = "statsmodels/datasets/fair/fair.csv" if name == "fair" else f"plotnine/data/{name}.csv"
    try:
        package = importlib.metadata.distribution(path.split("/")[0])
    except importlib.metadata.PackageNotFoundError:
        raise SystemExit("The tables are missing: pip install -e '.[benchmarks]'") from None
    table = pd.read_csv(str(package.locate_file(path)))
    table = table.drop(columns=["PID", "county"], errors="ignore")  # midwest's identifiers
    return table.sample(frac=1, random_state=0, ignore_index=True)[:rows]


def timed(function: Callable[[], Any]) -> tuple[Any, float]:
    """The result and the CPU seconds of all threads, compilation included."""
    start = time.process_time()
    result = function()
    return result, round(time.process_time() - start, 1)


def binary(name: str, folder: Path) -> Iterator[Result]:
    """The likelihood of a binary set, beside LearnSPN's published one."""
    train, valid, test = read_binary(folder, name)
    model, seconds = timed(lambda: sq.tables.DensityEstimator().fit(train, validation=valid))
    yield {
        "validation_nll": -model.score(valid),
        "test_nll": -model.score(test),
        "learnspn": LEARNSPN[name],
        "model": repr(model.model_),
        "cpu_seconds": seconds,
    }


def with_holes(name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A table, and the cells to remove. Every method sees only the rest, and is judged on these."""
    truth = read_mixed(name)
    return truth, truth.notna() & (np.random.default_rng(0).random(truth.shape) < HOLES)


def imputation(name: str, folder: Path) -> Iterator[Result]:
    """Our errors and intervals on the removed cells."""
    truth, removed = with_holes(name)
    holes = truth.mask(removed)
    imputer = sq.tables.Imputer()
    guess, seconds = timed(lambda: imputer.fit_transform(holes))
    intervals = imputer.intervals(holes, LEVEL)
    bounds = {
        column: (intervals[f"{column}_low"], intervals[f"{column}_high"])
        for column in truth
        if f"{column}_low" in intervals
    }
    figures = errors(truth, guess, removed) | coverage(truth, removed, bounds)
    yield {"method": "squnitary", **figures, "cpu_seconds": seconds}


def peers(name: str, folder: Path) -> Iterator[Result]:
    """The same for scikit-learn's imputers."""
    truth, removed = with_holes(name)
    for peer in (SimpleImputer(), KNNImputer(), IterativeImputer(random_state=0)):
        regresses = isinstance(peer, IterativeImputer)
        design = Design(truth.mask(removed), reference=regresses)
        filled, seconds = timed(functools.partial(peer.fit_transform, design.matrix))
        figures = errors(truth, design.table(filled), removed)
        if regresses:
            bounds = design.bounds(peer, filled)
            ordered = [column for column in bounds if not truth[column].isin((0, 1)).all()]
            figures |= coverage(truth, removed, {column: bounds[column] for column in ordered})
        yield {"method": type(peer).__name__, **figures, "cpu_seconds": seconds}


class Design:
    """A table as scikit-learn's imputers need it: standardised numbers and one-hot categories.

    With `reference`, the commonest label has no column. A regression would otherwise explain each
    label's column by its siblings, which are missing whenever it is.
    """

    def __init__(self, table: pd.DataFrame, reference: bool) -> None:
        numbers = table.select_dtypes("number")
        self.mean = numbers.mean()
        self.sd = numbers.std()
        self.one_hot = {}
        for name, cells in table.select_dtypes(exclude="number").items():
            commonest_first = pd.get_dummies(cells, dtype=float)[cells.value_counts().index]
            self.one_hot[name] = commonest_first.mask(cells.isna(), axis=0)
        self.skipped = int(reference)
        labels = (hot.iloc[:, self.skipped :] for hot in self.one_hot.values())
        self.matrix = np.hstack([(numbers - self.mean) / self.sd, *labels])

    def table(self, matrix: np.ndarray) -> pd.DataFrame:
        """A filled matrix as a table, with the label that scores highest in each cell."""
        start = len(self.mean)
        table = pd.DataFrame(matrix[:, :start], columns=self.mean.index) * self.sd + self.mean
        for name, hot in self.one_hot.items():
            scores = matrix[:, start : start + hot.shape[1] - self.skipped]
            start += scores.shape[1]
            if self.skipped:
                scores = np.c_[1 - scores.sum(axis=1), scores]
            table[name] = hot.columns[scores.argmax(axis=1)]
        return table

    def bounds(self, imputer: IterativeImputer, filled: np.ndarray) -> dict[str, tuple[Any, Any]]:
        """Normal intervals from the last Bayesian ridge regression of each column."""
        last = {step.feat_idx: step for step in imputer.imputation_sequence_}
        bounds = {}
        for index, name in enumerate(self.mean.index):
            step = last[index]
            centre, sd = step.estimator.predict(filled[:, step.neighbor_feat_idx], return_std=True)
            ends = norm.interval(LEVEL, centre, sd)
            bounds[name] = tuple(pd.Series(end * self.sd[name] + self.mean[name]) for end in ends)
        return bounds


def errors(truth: pd.DataFrame, guess: pd.DataFrame, removed: pd.DataFrame) -> Result:
    """Averages over columns: the RMSE in standard deviations, and the share of wrong labels."""
    numbers = truth.select_dtypes("number")
    labels = truth.select_dtypes(exclude="number")
    squared = (guess[numbers.columns].astype(float) - numbers).where(removed) ** 2
    wrong = [(guess[name] != labels[name])[removed[name]].mean() for name in labels]
    return {
        "rmse": (np.sqrt(squared.mean()) / numbers.std()).mean(),
        "wrong_labels": np.mean(wrong) if wrong else None,
    }


def coverage(truth: pd.DataFrame, removed: pd.DataFrame, bounds: dict[str, Any]) -> Result:
    """The share of removed numbers inside their interval, and its median length in sd."""
    inside = []
    lengths = []
    for name, ends in bounds.items():
        low, high = (end[removed[name]].astype(float) for end in ends)
        inside.append(truth.loc[removed[name], name].between(low, high))
        lengths.append((high - low) / truth[name].std())
    return {"coverage": pd.concat(inside).mean(), "length": pd.concat(lengths).median()}


def likelihood(name: str, folder: Path) -> Iterator[Result]:
    """Rounding is undone with uniform noise, or either model could gain by piling mass on ties."""
    if steps := CONTINUOUS[name]:
        x = read_mixed(name)[list(steps)].dropna().to_numpy(float)
        x = x + np.random.default_rng(0).uniform(-0.5, 0.5, x.shape) * list(steps.values())
        train, test = np.split(x, [int(0.8 * len(x))])
        ours = sq.tables.DensityEstimator().fit(train)
        yield {"squnitary": -ours.score(test), **gaussian_mixture(train, test)}


def gaussian_mixture(train: np.ndarray, test: np.ndarray) -> Result:
    """Size and ridge are chosen on a fifth of the training rows, and then all of them are used."""
    mean = train.mean(axis=0)
    sd = train.std(axis=0)
    train = (train - mean) / sd
    test = (test - mean) / sd
    inner, valid = np.split(train, [int(0.8 * len(train))])
    sizes = [size for size in (1, 2, 3, 4, 6, 8, 16, 32, 64) if 20 * size <= len(inner)]
    grid = itertools.product(sizes, (1e-6, 1e-4, 1e-2))
    models = [GaussianMixture(size, reg_covar=ridge, random_state=0) for size, ridge in grid]
    best = max(models, key=lambda model: model.fit(inner).score(valid)).fit(train)
    return {"gaussian_mixture": np.log(sd).sum() - best.score(test), "gaussians": best.n_components}


def speed(name: str, folder: Path) -> Iterator[Result]:
    """The wall time of `squnitary fit` in a new process, for ten columns of diamonds."""
    rows, _, holes = name.partition("-")
    table = read_mixed("diamonds", int(rows)).convert_dtypes()
    removed = np.random.default_rng(0).random(table.shape) < HOLES * bool(holes)
    with tempfile.TemporaryDirectory() as scratch:
        table.mask(removed).to_csv(f"{scratch}/table.csv", index=False)
        command = [sys.executable, "-m", "squnitary", "fit", "table.csv", "-o", "model.npz", "-q"]
        cold = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        start = time.perf_counter()
        subprocess.run(command, cwd=scratch, check=True, env=cold)
        yield {"wall_seconds": round(time.perf_counter() - start, 1)}


PARTS = {
    "binary": (binary, LEARNSPN),
    "imputation": (imputation, CONTINUOUS),
    "peers": (peers, CONTINUOUS),
    "likelihood": (likelihood, CONTINUOUS),
    "speed": (speed, ("300", "300-holes", "50000", "50000-holes")),
}


def as_line(result: Result) -> str:
    """A result as a line of JSON, with three decimals."""
    rounded = {k: round(v, 3) if isinstance(v, float) else v for k, v in result.items()}
    return json.dumps(rounded) + "\n"


def main() -> None:
    """Run the parts and sets that the command line names, and that are not yet done."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    sets = list(dict.fromkeys(name for _, names in PARTS.values() for name in names))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=sets, default=sets)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("-o", "--output", type=Path, default=Path("tables-results.jsonl"))
    arguments = parser.parse_args()
    lines = arguments.output.read_text("utf-8").splitlines() if arguments.output.exists() else []
    done = {(result["part"], result["set"]) for result in map(json.loads, lines)}
    for part in arguments.parts:
        run, names = PARTS[part]
        for name in names:
            if name not in arguments.only or (part, name) in done:
                continue
            results = run(name, arguments.folder)
            text = "".join(as_line({"part": part, "set": name} | result) for result in results)
            print(text, end="", flush=True)
            with arguments.output.open("a", encoding="utf-8") as output:
                output.write(text)


if __name__ == "__main__":
    main()
