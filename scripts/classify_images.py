"""A classifier of images with missing pixels, beside an MLP that gets them filled with means.

    python scripts/classify_images.py FOLDER

FOLDER holds FashionMNIST's four IDX files, gzipped. The classifier is a mixture with one tree for
each class, which integrates out whatever is missing. Both train on 55,000 complete images.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
from sklearn.neural_network import MLPClassifier

import squnitary as sq

PIXELS = 28 * 28
CLASSES = 10
LEVELS = 8  # of grey, which is enough to tell the classes apart
MISSING = (0.0, 0.5, 0.9)
TRAINING_ROWS = 55_000  # the others chose the settings


def read(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    def values(name: str, header: int) -> np.ndarray:
        content = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    return values("images-idx3", 16).reshape(-1, PIXELS), values("labels-idx1", 8)


def as_rows(images: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.column_stack([images // (256 // LEVELS), labels]).astype(np.float32)


def train(rows: np.ndarray) -> sq.Mixture:
    graph = sq.regions.from_nested((sq.regions.quad_tree(28, 28), PIXELS))
    bases = [sq.Categorical(LEVELS)] * PIXELS + [sq.Categorical(CLASSES)]
    tree = sq.compile(graph, bases, width=6, input_width=[3] * PIXELS + [1])
    by_class = [rows[rows[:, PIXELS] == label] for label in range(CLASSES)]
    options = {"validation": False, "epochs": 6, "learning_rate": 0.05, "clip": 2}
    trees = [sq.fit(tree, own, **options)[0] for own in by_class]
    return sq.Mixture(trees, [len(own) for own in by_class])


def accuracy(classifier: sq.Mixture, rows: np.ndarray, is_missing: np.ndarray) -> float:
    observed = np.pad(~is_missing, ((0, 0), (0, 1)))
    pieces = zip(np.array_split(rows, 10), np.array_split(observed, 10), strict=True)
    # In pieces, since a posterior keeps a matrix for each pixel of each row.
    guesses = [classifier.posterior(*piece)[PIXELS].probs.argmax(1) for piece in pieces]
    return float(np.mean(np.concatenate(guesses) == rows[:, PIXELS]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    images, labels = (array[:TRAINING_ROWS] for array in read(folder, "train"))
    test_images, test_labels = read(folder, "t10k")
    classifier = train(as_rows(images, labels))
    mlp = MLPClassifier((256,), early_stopping=True, n_iter_no_change=3, random_state=0)
    mlp.fit(images / np.float32(255), labels)

    print("| pixels missing | mixture of trees | MLP on mean-filled pixels |\n|--:|--:|--:|")
    noise = np.random.default_rng(0).random(test_images.shape)
    for fraction in MISSING:
        is_missing = noise < fraction
        ours = accuracy(classifier, as_rows(test_images, test_labels), is_missing)
        filled = np.where(is_missing, images.mean(0), test_images)
        peer = mlp.score((filled / 255).astype(np.float32), test_labels)
        print(f"| {fraction:.0%} | {ours:.1%} | {peer:.1%} |", flush=True)


if __name__ == "__main__":
    main()
