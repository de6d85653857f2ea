"""Text beside n-grams and a hidden Markov model; proteins beside independent sites and a tree.

python benchmarks/sequences.py text input.txt.gz
python benchmarks/sequences.py constrained input.txt.gz
python benchmarks/sequences.py proteins family.a2m.gz

Every option of every method is chosen on the validation part.
"""

import argparse
import gzip
import itertools
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csgraph

import squnitary as sq

ALPHABET = " abcdefghijklmnopqrstuvwxyz"
LETTERS = len(ALPHABET)
WINDOW = 40  # symbols under a constraint
ROW = 128  # symbols
RESIDUES = "-ACDEFGHIKLMNPQRSTVWY"
SAME_CLUSTER = 0.8  # the share of equal sites that joins two proteins

Bits = Callable[[np.ndarray], float]  # per symbol of some data
Method = Callable[[], list[Bits]]  # fits a candidate for each of its options


def read(path: Path) -> str:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        return file.read()


def compare(methods: dict[str, Method], validation: np.ndarray, test: np.ndarray) -> Iterator[str]:
    yield "| model | validation | test | CPU s |\n|---|--:|--:|--:|"
    for name, method in methods.items():
        began = time.process_time()
        bits = min(method(), key=lambda candidate: candidate(validation))
        seconds = time.process_time() - began
        yield f"| {name} | {bits(validation):.3f} | {bits(test):.3f} | {seconds:.0f} |"


def bits_of(model: sq.Model | sq.SequenceModel, x: np.ndarray) -> float:
    return -float(model.log_prob(x).sum()) / x.size / np.log(2)


def text_parts(path: Path) -> list[np.ndarray]:
    """Letters and the space: the first 90% to train on, and 5% each for validation and the test."""
    letters = re.sub("[^a-z]+", " ", read(path).lower())
    symbols = np.maximum(np.frombuffer(letters.encode(), np.uint8).astype(int) - ord("a") + 1, 0)
    return np.split(symbols, [len(symbols) * 18 // 20, len(symbols) * 19 // 20])


def rows(part: np.ndarray) -> np.ndarray:
    return part[: len(part) // ROW * ROW].reshape(-1, ROW)


def fitted_chain(
    train: np.ndarray, validation: np.ndarray, width: int, dtype: str, **options: Any
) -> sq.SequenceModel:
    start = sq.SequenceModel(sq.Categorical(LETTERS), width=width, dtype=dtype)
    return sq.fit(start, rows(train), validation=rows(validation), progress=False, **options)[0]


def constrained(path: Path, width: int, epochs: int) -> Iterator[str]:
    """Bits per character of the test text's windows that hold a word, given that they hold it.

    A hidden Markov model with twice as many real states takes as many operations for a symbol.
    """
    train, validation, test = text_parts(path)
    chain = fitted_chain(train, validation, width, "complex64", epochs=epochs, batch_size=128)
    hidden = min(hidden_markov(rows(train), 2 * width), key=lambda bits: bits(validation))
    move, emit = hidden.args
    windows = np.lib.stride_tricks.sliding_window_view(test, WINDOW)[::5]
    texts = ["".join(ALPHABET[symbol] for symbol in window) for window in windows]
    yield "| word | windows | `SequenceModel` | hidden Markov model |\n|---|--:|--:|--:|"
    for word in "king", "love", "father":
        x = windows[[word in text for text in texts]]
        given, _ = chain.constrain(sq.constraints.regex(f".*{word}.*", ALPHABET), WINDOW)
        # By the letters of the word that have been matched. No word here repeats its first letter.
        beliefs = np.eye(len(word) + 1, 1) * np.full(len(move), 1 / len(move))
        for _ in range(WINDOW):
            following = np.zeros_like(beliefs)
            for matched, letter in itertools.product(range(len(word) + 1), ALPHABET):
                after = (
                    matched + 1 if word[matched : matched + 1] == letter else int(letter == word[0])
                )
                following[matched if matched == len(word) else after] += (
                    beliefs[matched] * emit[ALPHABET.index(letter)]
                )
            beliefs = following @ move
        of_hidden = np.mean(list(map(hidden, x))) + np.log2(beliefs[-1].sum()) / WINDOW
        yield f"| {word} | {len(x)} | {bits_of(given, x):.3f} | {of_hidden:.3f} |"


def text(path: Path, width: int, epochs: int) -> Iterator[str]:
    """The validation and the test part are each scored as one sequence."""
    train, validation, test = text_parts(path)

    def chain() -> list[Bits]:
        options = {"epochs": epochs, "batch_size": 32, "clip": 10}
        return [partial(bits_of, fitted_chain(train, validation, width, "float32", **options))]

    methods: dict[str, Method] = {
        f"Kneser-Ney {order}-gram": partial(kneser_ney, train, order) for order in (3, 4, 5)
    }
    methods["hidden Markov model, 96 states"] = partial(hidden_markov, rows(train), 96)
    methods[f"`SequenceModel`, real, width {width}"] = chain
    return compare(methods, validation, test)


def kneser_ney(train: np.ndarray, order: int) -> list[Bits]:
    """Interpolated, with a candidate for each discount."""

    def grams(x: np.ndarray) -> np.ndarray:
        """Each symbol with those before it, as a number. Spaces come before the first."""
        padded = np.pad(x, (order - 1, 0))
        windows = np.lib.stride_tricks.sliding_window_view(padded, order)
        return windows @ LETTERS ** np.arange(order)[::-1]

    # A shorter gram counts the different symbols that come before it.
    tables = [np.bincount(grams(train), minlength=LETTERS**order).astype(np.float32)]
    while len(tables) < order:
        tables.append((tables[-1].reshape(LETTERS, -1) > 0).sum(0))

    def bits(discount: float, x: np.ndarray) -> float:
        p = np.full(len(x), 1 / LETTERS)
        for table in reversed(tables):
            context, symbol = np.divmod(grams(x) % len(table), LETTERS)
            counts = table.reshape(-1, LETTERS)[context]
            kept = np.maximum(counts[np.arange(len(x)), symbol] - discount, 0)
            total = counts.sum(1)
            mixed = (kept + discount * (counts > 0).sum(1) * p) / np.maximum(total, 1)
            p = np.where(total > 0, mixed, p)
        return -np.log2(p).mean()

    return [partial(bits, discount) for discount in (0.6, 0.7, 0.8, 0.9)]


def hidden_markov(rows: np.ndarray, states: int, epochs: int = 40) -> list[Bits]:
    """Stepwise EM on batches of rows, with a candidate after every tenth epoch."""
    rng = np.random.default_rng(0)
    moves = rng.uniform(0.5, 1.5, (states, states))
    emissions = rng.uniform(0.5, 1.5, (LETTERS, states)) * np.bincount(rows.ravel())[:, None]

    def forward(move: np.ndarray, emit: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The filtered states (length, rows, states), and each symbol's probability."""
        beliefs = emit[x.T]
        p = np.empty(x.T.shape, np.float32)
        prior = np.full(states, 1 / states, np.float32)
        for position, belief in enumerate(beliefs):
            belief *= prior
            p[position] = belief.sum(1)
            belief /= p[position, :, None]
            prior = belief @ move
        return beliefs, p

    def bits(move: np.ndarray, emit: np.ndarray, x: np.ndarray) -> float:
        return -np.log2(forward(move, emit, x[None])[1].astype(float)).mean()

    candidates: list[Bits] = []
    for epoch in range(1, epochs + 1):
        for x in np.array_split(rng.permutation(rows), len(rows) // 256):
            move = (moves / moves.sum(1, keepdims=True)).astype(np.float32)
            emit = (emissions / emissions.sum(0)).astype(np.float32)
            beliefs, p = forward(move, emit, x)
            future = np.ones_like(beliefs[0])
            pairs = np.zeros_like(move)
            for position in range(ROW - 1, 0, -1):
                ahead = future * emit[x[:, position]] / p[position, :, None]
                beliefs[position] *= future
                pairs += beliefs[position - 1].T @ ahead
                future = ahead @ move.T
            beliefs[0] *= future
            seen = np.eye(LETTERS, dtype=np.float32)[x.T.ravel()].T @ beliefs.reshape(-1, states)
            rate = 0.7 if epoch <= 0.75 * epochs else 0.1
            moves = (1 - rate) * moves + rate * (pairs * move + 1e-4)
            emissions = (1 - rate) * emissions + rate * (seen + 1e-4)
        if epoch % 10 == 0:
            candidates.append(partial(bits, move, emit))
    return candidates


def proteins(path: Path) -> Iterator[str]:
    """Whole clusters of similar proteins go to the training (80%), validation or test part."""
    entries = ["".join(entry.splitlines()[1:]) for entry in read(path).split(">")[1:]]
    x = np.array([[max(RESIDUES.find(letter), 0) for letter in entry] for entry in entries])
    hot = np.eye(len(RESIDUES), dtype=np.float32)[x].reshape(len(x), -1)
    count, clusters = csgraph.connected_components(hot @ hot.T >= SAME_CLUSTER * x.shape[1])
    order = np.random.default_rng(0).permutation(count)
    shares = np.empty(count)
    shares[order] = np.cumsum(np.bincount(clusters)[order]) / len(x)
    part = np.digitize(shares[clusters], [0.8, 0.9])
    train, validation, test = (x[part == number] for number in range(3))
    graph = sq.regions.chow_liu(train, categorical=range(x.shape[1]))

    def circuits(widths: tuple[int, ...], **options: object) -> list[Bits]:
        basis = sq.Categorical(len(RESIDUES))
        starts = [sq.compile(graph, basis, width=width, **options) for width in widths]
        fits = [sq.fit(start, train, validation=validation, progress=False) for start in starts]
        return [partial(bits_of, model) for model, _ in fits]

    methods: dict[str, Method] = {
        "independent sites": partial(tree_of_sites, train, is_connected=False),
        "Chow-Liu tree": partial(tree_of_sites, train, is_connected=True),
        "unitary tree, Kronecker": partial(circuits, (4, 8, 12)),
        "free tree, Hadamard": partial(circuits, (8, 16, 32), product="hadamard", unitary=False),
    }
    yield f"{len(train)}, {len(validation)} and {len(test)} proteins of {x.shape[1]} sites"
    yield from compare(methods, validation, test)


def tree_of_sites(train: np.ndarray, is_connected: bool) -> list[Bits]:
    """Each site given its parent, with a candidate for each weight of the smoothing prior."""
    count, sites = train.shape
    states = len(RESIDUES)
    hot = np.eye(states, dtype=np.float32)[train].reshape(count, -1)
    pairs = (hot.T @ hot).reshape(sites, states, sites, states)
    singles = hot.sum(0).reshape(sites, states)
    expected = singles[:, :, None, None] * singles / count
    information = (pairs * np.log((pairs + 1e-9) / (expected + 1e-9))).sum((1, 3))
    tree = csgraph.minimum_spanning_tree(information.max() + 1 - information)
    _, parents = csgraph.breadth_first_order(tree, 0, directed=False)

    def bits(prior: float, x: np.ndarray) -> float:
        site = np.arange(sites)
        p = (singles[site, x] + 0.5) / (count + 0.5 * states)
        if is_connected:
            parent = np.maximum(parents, 0)
            together = pairs[parent, x[:, parent], site, x]
            given = (together + prior * p) / (singles[parent, x[:, parent]] + prior)
            p = np.where(parents >= 0, given, p)
        return -np.log2(p).mean()

    return [partial(bits, prior) for prior in (3, 10, 30, 100)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["text", "constrained", "proteins"])
    parser.add_argument("path", type=Path)
    parser.add_argument("--width", type=int, default=96)
    parser.add_argument("--epochs", type=int, default=5)
    given = parser.parse_args()
    of_text = {"text": text, "constrained": constrained}.get(given.part)
    for line in of_text(given.path, given.width, given.epochs) if of_text else proteins(given.path):
        print(line, flush=True)
