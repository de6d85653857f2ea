"""Tables with default settings, beside other methods: imputation, draws, anomalies and more.

    python benchmarks/tables.py FOLDER [--only nltcs penguins] [--parts binary] [--seeds 0 1 2]

FOLDER holds tables/NAME.csv.gz for adult, magic, beijing and default; anomalies/NAME.npz, with rows
X and labels y; and the binary sets, as [binary/]NAME.npz or as [datasets/]NAME/NAME.SPLIT.data. The
other tables are read from the packages of the `benchmarks` extra.

The data and the removed cells are always the same, and a seed is the `random_state` of our methods.
The other methods run with seed 0 only. Each result is a line of JSON, printed and appended to the
output when its set is done. Sets that the output already holds are skipped, so a run can be stopped
and resumed. The means over the seeds end each run.
"""

import argparse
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

import jax
import numpy as np
import pandas as pd
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer
from sklearn.metrics import roc_auc_score
from table_data import (
    LARGE,
    RARE_CLASSES,
    UNSEEN,
    missing_given_outcome,
    read_anomalies,
    read_binary,
    read_mixed,
)
from table_judges import detection, nearer_to_training, pooled_slope
from table_peers import Design, anomaly_scores, gaussian_copula, gaussian_mixture, miss_forest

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
}
MIXED = (*CONTINUOUS, "fair", *LARGE, *UNSEEN)
ANOMALIES = (
    *("breastw", "glass", "letter", "stamps", "vowels", "wilt"),
    *("cardio", "ionosphere", "pageblocks", "thyroid", "wbc", "wine"),
    *RARE_CLASSES,
)
MOST_ROWS = 10_000  # for likelihoods
IMPUTED_ROWS = 5000
DRAWS = 10
REPLICATIONS = 40
HOLES = 0.2  # the fraction of the cells that is removed
LEVEL = 0.9  # of the intervals


def timed(function: Callable[[], Any]) -> tuple[Any, float]:
    """The result and the CPU seconds of all threads, compilation included."""
    start = time.process_time()
    result = function()
    return result, round(time.process_time() - start, 1)


def binary(name: str, folder: Path, seed: int) -> Iterator[Result]:
    """The likelihood of a binary set, and LearnSPN's published one."""
    train, valid, test = read_binary(folder, name)
    model = sq.tables.DensityEstimator(random_state=seed).fit(train, validation=valid)
    yield {"method": "squnitary", "test_nll": -model.score(test), "learnspn": LEARNSPN[name]}


def imputation(name: str, folder: Path, seed: int) -> Iterator[Result]:
    """Errors on removed cells. Every method sees only the rest."""
    truth = read_mixed(folder, name, IMPUTED_ROWS)
    removed = truth.notna() & (np.random.default_rng(0).random(truth.shape) < HOLES)
    holes = truth.mask(removed)
    imputer = sq.tables.Imputer(random_state=seed)
    guess, seconds = timed(lambda: imputer.fit_transform(holes))
    intervals = imputer.intervals(holes, LEVEL)
    bounds = {
        column: (intervals[f"{column}_low"], intervals[f"{column}_high"])
        for column in truth
        if f"{column}_low" in intervals
    }
    figures = errors(truth, guess, removed) | coverage(truth, removed, bounds)
    yield {"method": "squnitary", **figures, "cpu_seconds": seconds}

    guess, seconds = timed(lambda: miss_forest(holes))
    yield {"method": "MissForest", **errors(truth, guess, removed), "cpu_seconds": seconds}

    design = Design(holes)
    linear = IterativeImputer(random_state=0)
    filled, seconds = timed(lambda: linear.fit_transform(design.matrix))
    figures = errors(truth, design.table(filled), removed)
    figures |= coverage(truth, removed, design.bounds(linear, filled, LEVEL))
    yield {"method": "IterativeImputer", **figures, "cpu_seconds": seconds}


def multiple_imputation(name: str, folder: Path, seed: int) -> Iterator[Result]:
    """The slope of y on x, whose true value is 1, and how often its 95% interval covers that."""

    def ours(holes: pd.DataFrame) -> list[Any]:
        model = sq.tables.Imputer(random_state=seed).fit(holes).model_
        return [model.impute(holes, "draw", seed * DRAWS + n) for n in range(DRAWS)]

    def linear(holes: pd.DataFrame) -> list[Any]:
        imputers = (IterativeImputer(sample_posterior=True, random_state=n) for n in range(DRAWS))
        return [imputer.fit_transform(holes) for imputer in imputers]

    tables = [missing_given_outcome(np.random.default_rng(n)) for n in range(REPLICATIONS)]
    for method, complete in {"squnitary": ours, "IterativeImputer": linear}.items():
        slopes, margins = np.array([pooled_slope(complete(holes)) for holes in tables]).T
        covered = int(np.sum(np.abs(slopes - 1) <= margins))
        yield {"method": method, "slope": slopes.mean(), "covered": covered, "of": REPLICATIONS}


def draws(name: str, folder: Path, seed: int) -> Iterator[Result]:
    """Whether draws can be told from the complete training rows, and whether they copy them."""
    table = read_mixed(folder, name).dropna()
    unseen = table[: len(table) // 10]
    train = table[len(unseen) :]

    def judged(drawn: pd.DataFrame) -> Result:
        nearer = nearer_to_training(train[: len(unseen)], unseen, drawn)
        return {"detection": detection(train, drawn), "nearer": nearer}

    model = sq.tables.DensityEstimator(random_state=seed).fit(train)
    drawn = model.sample(len(train), random_state=seed)
    yield {"method": "squnitary", **judged(drawn), "unseen_nll": -model.score(unseen)}
    drawn = gaussian_copula(train, len(train), np.random.default_rng(0))
    yield {"method": "Gaussian copula", **judged(drawn)}


def anomalies(name: str, folder: Path, seed: int) -> Iterator[Result]:
    """The area under the ROC curve, of detectors that are fitted with the anomalies in."""
    x, is_anomaly = read_anomalies(folder, name)
    scores = -sq.tables.OutlierDetector(random_state=seed).fit(x).score_samples(x)
    yield {"method": "squnitary", "auc": roc_auc_score(is_anomaly, scores)}
    for method, scores in anomaly_scores(x).items():
        yield {"method": method, "auc": roc_auc_score(is_anomaly, scores)}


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


def likelihood(name: str, folder: Path, seed: int) -> Iterator[Result]:
    """Rounding is undone with uniform noise, or either model could gain by piling mass on ties."""
    steps = CONTINUOUS[name]
    x = read_mixed(folder, name, MOST_ROWS)[list(steps)].dropna().to_numpy(float)
    x = x + np.random.default_rng(0).uniform(-0.5, 0.5, x.shape) * list(steps.values())
    train, test = np.split(x, [int(0.8 * len(x))])
    ours = sq.tables.DensityEstimator(random_state=seed).fit(train)
    yield {"method": "squnitary", "test_nll": -ours.score(test)}
    yield {"method": "Gaussian mixture", **gaussian_mixture(train, test)}


def speed(name: str, folder: Path, seed: int) -> Iterator[Result]:
    """The wall time of `squnitary fit` on diamonds in a new process, and of importing libraries."""
    rows, _, holes = name.partition("-")
    table = read_mixed(folder, "diamonds", int(rows)).convert_dtypes()
    removed = np.random.default_rng(0).random(table.shape) < HOLES * bool(holes)
    with tempfile.TemporaryDirectory() as scratch:
        table.mask(removed).to_csv(f"{scratch}/table.csv", index=False)
        commands = {
            "import_seconds": ["-c", "import equinox, pandas, scipy.special"],
            "wall_seconds": ["-m", "squnitary", "fit", "table.csv", "-o", "model.npz", "-q"],
        }
        cold = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        result: Result = {"method": "squnitary"}
        for figure, words in commands.items():
            start = time.perf_counter()
            subprocess.run([sys.executable, *words], cwd=scratch, check=True, env=cold)
            result[figure] = round(time.perf_counter() - start, 1)
        yield result


PARTS = {
    "multiple": (multiple_imputation, ("regression",)),
    "draws": (draws, LARGE),
    "imputation": (imputation, MIXED),
    "likelihood": (likelihood, CONTINUOUS),
    "anomalies": (anomalies, ANOMALIES),
    "binary": (binary, LEARNSPN),
    "speed": (speed, ("300", "300-holes", "50000", "50000-holes")),
}


def as_line(result: Result) -> str:
    """A result as a line of JSON, with three decimals."""
    rounded = {k: round(v, 3) if isinstance(v, float) else v for k, v in result.items()}
    return json.dumps(rounded) + "\n"


def summary(results: pd.DataFrame) -> str:
    """A table for each part, with the means over the seeds."""
    means = results.drop(columns="seed").groupby(["part", "set", "method"], sort=False).mean()
    tables = (rows.dropna(axis=1, how="all") for _, rows in means.groupby("part", sort=False))
    return "".join(f"\n{table.round(3).to_string(na_rep='')}\n" for table in tables)


def main() -> None:
    """Run the parts and sets that the command line names, and that are not yet done."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    sets = list(dict.fromkeys(name for _, names in PARTS.values() for name in names))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=sets, default=sets)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--no-peers", action="store_true", help="run only our methods")
    parser.add_argument("-o", "--output", type=Path, default=Path("tables-results.jsonl"))
    arguments = parser.parse_args()
    lines = arguments.output.read_text("utf-8").splitlines() if arguments.output.exists() else []
    done = {(result["seed"], result["part"], result["set"]) for result in map(json.loads, lines)}
    for seed, part in itertools.product(arguments.seeds, arguments.parts):
        run, names = PARTS[part]
        for name in names:
            if name not in arguments.only or (seed, part, name) in done:
                continue
            jax.clear_caches()  # so that every set pays for its own compilation
            # Each part gives our result first, and the others only if it is asked for more.
            count = 1 if seed or arguments.no_peers else None
            results = itertools.islice(run(name, arguments.folder, seed), count)
            place = {"seed": seed, "part": part, "set": name}
            text = "".join(as_line(place | result) for result in results)
            print(text, end="", flush=True)
            with arguments.output.open("a", encoding="utf-8") as output:
                output.write(text)
    if arguments.output.exists():
        print(summary(pd.read_json(arguments.output, lines=True, dtype={"set": str})))


if __name__ == "__main__":
    main()
