"""Learning from incomplete digits: the exact marginal likelihood against filling in the mode.

Removes 30% of the training and validation values at random, and scores on complete test images.
"""

import argparse

import jax
import numpy as np
from scipy import stats

import squnitary as sq
from squnitary import experiments
from squnitary.training import score


def compare(*, seed: int, width: int = 4, epochs: int | None = None) -> dict[str, float]:
    """Test bits per dimension of one model trained on each of three versions of the data."""
    complete = experiments.load_dataset(experiments.Data(name="digits", seed=seed))
    with_holes = experiments.load_dataset(experiments.Data(name="digits", seed=seed, missing=0.3))
    assert complete.validation and with_holes.validation
    incomplete = with_holes.train.read(), with_holes.validation.read()
    modes = stats.mode(incomplete[0], nan_policy="omit").mode
    versions = {
        "complete data": (complete.train, complete.validation),
        "30% missing, marginalised": incomplete,
        "30% missing, filled with modes": [np.where(np.isnan(x), modes, x) for x in incomplete],
    }
    key = jax.random.key(seed)
    start = sq.compile(sq.regions.quad_tree(8, 8), sq.Categorical(17), width=width, key=key)
    bits = {}
    for name, (train, validation) in versions.items():
        model, _ = sq.fit(
            start, train, validation=validation, key=key, epochs=epochs, progress=False
        )
        bits[name] = score(model, complete.test).bits_per_dimension
    return bits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="how many repetitions")
    seeds = parser.parse_args().seeds
    experiments.use_compilation_cache()
    runs = [compare(seed=seed) for seed in range(seeds)]
    print(f"Test bits per dimension, seeds 0 to {seeds - 1}")
    for name in runs[0]:
        print(f"{name:<32}" + "  ".join(f"{run[name]:.3f}" for run in runs))


if __name__ == "__main__":
    main()
