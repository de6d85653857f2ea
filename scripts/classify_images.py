"""A classifier of images with missing pixels, beside an MLP that gets them filled with means.

    python scripts/classify_images.py FOLDER

FOLDER holds FashionMNIST's four IDX files, gzipped. The circuit models the label and the pixels
together, so it integrates out whatever is missing. Both train on 55,000 complete images.
"""

import argparse
import gzip
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.neural_network import MLPClassifier

import squnitary as sq

PIXELS = 28 * 28
CLASSES = 10
LEVELS = 8  # of grey, which is enough to tell the classes apart
MISSING = (0.0, 0.5, 0.9)
VALIDATION_ROWS = 5000
LIKELIHOOD_WEIGHT = 0.02  # of log p(pixels), beside log p(label | pixels)


def read(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    def values(name: str, header: int) -> np.ndarray:
        content = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    return values("images-idx3", 16).reshape(-1, PIXELS), values("labels-idx1", 8)


def as_rows(images: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.column_stack([images // (256 // LEVELS), labels]).astype(np.float32)


def loss(model: sq.Model, rows: jax.Array) -> jax.Array:
    pixels = jnp.arange(PIXELS + 1) < PIXELS
    return -model.log_prob(rows, clip=4) + (1 - LIKELIHOOD_WEIGHT) * model.log_marginal(
        rows, pixels
    )


def accuracy(model: sq.Model, rows: np.ndarray, is_missing: np.ndarray) -> float:
    holed = np.where(np.pad(is_missing, ((0, 0), (0, 1)), constant_values=True), np.nan, rows)
    pieces = np.array_split(holed, 10)  # a posterior keeps a matrix for each pixel of each row
    guesses = [model.posterior(piece)[PIXELS].probs.argmax(1) for piece in pieces]
    return float(np.mean(np.concatenate(guesses) == rows[:, PIXELS]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    images, labels = (array[:-VALIDATION_ROWS] for array in read(folder, "train"))
    validation = as_rows(*read(folder, "train"))[-VALIDATION_ROWS:]
    test_images, test_labels = read(folder, "t10k")

    graph = sq.regions.from_nested((sq.regions.quad_tree(28, 28), PIXELS))
    bases = [sq.Categorical(LEVELS)] * PIXELS + [sq.Categorical(CLASSES)]
    widths = [4] * PIXELS + [CLASSES]
    model = sq.compile(graph, bases, width=[6, 8, 8, 10, 10, 12, 16], input_width=widths)
    joint, _ = sq.fit(model, as_rows(images, labels), validation=validation, epochs=3)
    tuned, _ = sq.fit(
        joint,
        as_rows(images, labels),
        validation=validation,
        loss=loss,
        epochs=2,
        learning_rate=0.02,
        initialize=False,
    )
    mlp = MLPClassifier((256,), early_stopping=True, n_iter_no_change=3, random_state=0)
    mlp.fit(images / np.float32(255), labels)

    print("| pixels missing | circuit | circuit, tuned on the label | MLP |\n|--:|--:|--:|--:|")
    noise = np.random.default_rng(0).random(test_images.shape)
    for fraction in MISSING:
        is_missing = noise < fraction
        rows = as_rows(test_images, test_labels)
        scores = [accuracy(each, rows, is_missing) for each in (joint, tuned)]
        filled = np.where(is_missing, images.mean(0), test_images)
        scores.append(mlp.score((filled / 255).astype(np.float32), test_labels))
        print(f"| {fraction:.0%} | {' | '.join(f'{score:.1%}' for score in scores)} |", flush=True)


if __name__ == "__main__":
    main()
