"""Densities of continuous tables: one circuit on bases from data, beside a Gaussian mixture.

    python benchmarks/continuous.py FOLDER [magic diamonds ...]

FOLDER is that of tables.py. Figures are test nats on standardised columns. Rounding is undone with
uniform noise, or a model could gain by piling mass on ties. Options are chosen on validation rows.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.mixture import GaussianMixture
from table_data import read_mixed

import squnitary as sq

COLUMNS = {
    "magic": None,
    "beijing": ["pm2.5", "DEWP", "TEMP", "PRES", "Iws"],
    "credit": ["Seniority", "Age", "Expenses", "Income", "Amount", "Price"],
    "txhousing": ["sales", "volume", "median", "listings", "inventory"],
    "diamonds": ["carat", "depth", "price", "x", "y", "z"],
}
MOST_ROWS = 20_000
# The candidates: whether the circuit is unitary, the size of its bases, and its width.
OPTIONS = (True, 24, 12), (False, 12, 12), (False, 32, 32)


def parts_of(folder: Path, name: str) -> list[np.ndarray]:
    """The training (80%), validation and test rows."""
    table = read_mixed(folder, name, MOST_ROWS)
    table = table[COLUMNS[name]] if COLUMNS[name] else table.select_dtypes("number")
    x = table.dropna().to_numpy(float)
    steps = [np.diff(pd.unique(np.sort(column))).min() for column in x.T]
    x = x + np.random.default_rng(0).uniform(-0.5, 0.5, x.shape) * steps
    count = len(x) * 8 // 10
    return np.split((x - x[:count].mean(0)) / x[:count].std(0), [count, len(x) * 9 // 10])


def circuit(
    train: np.ndarray, validation: np.ndarray, unitary: bool, size: int, width: int
) -> sq.Model:
    graph, bases = sq.regions.chow_liu(train), sq.bases.from_data(train, size)
    product = "kronecker" if unitary else "hadamard"
    start = sq.compile(graph, bases, width=width, product=product, unitary=unitary)
    return sq.fit(start, train, validation=validation, progress=False)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tables", nargs="*", default=list(COLUMNS))
    given = parser.parse_args()
    print("| table | rows × columns | unitary | free | CPU s | mixture | components | CPU s |")
    for name in given.tables:
        train, validation, test = parts_of(given.folder, name)
        began = time.process_time()
        unitary, *free = (circuit(train, validation, *options) for options in OPTIONS)
        best = max(free, key=lambda candidate: candidate.log_prob(validation).mean())
        between = time.process_time()
        mixtures = [GaussianMixture(2**power, random_state=0).fit(train) for power in range(1, 8)]
        mixture = max(mixtures, key=lambda candidate: candidate.score(validation))
        print(
            f"| {name} | {len(train) * 10 // 8:,} × {train.shape[1]} "
            f"| {-unitary.log_prob(test).mean():.2f} | {-best.log_prob(test).mean():.2f} "
            f"| {between - began:.0f} | {-mixture.score(test):.2f} | {mixture.n_components} "
            f"| {time.process_time() - between:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
