"""An output head beside independent sigmoids, on a hierarchy of labels and on paths in a grid.

    python benchmarks/heads.py FOLDER

FOLDER holds ImCLEF07A_Train.arff, ImCLEF07A_Test.arff and the grid's test.data, as in the
repository KareemYousrii/SPL. Both methods train the same network with `sq.fit`, and validation rows
choose the epoch. A violation is a prediction that breaks the hierarchy, or is no path between the
two ends.
"""

import argparse
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import squnitary as sq

SIDE = 4
# The grid's edges, as the data numbers them: along the rows, and then down the columns.
EDGES = [(r * SIDE + c, r * SIDE + c + 1) for r in range(SIDE) for c in range(SIDE - 1)]
EDGES += [(r * SIDE + c, (r + 1) * SIDE + c) for c in range(SIDE) for r in range(SIDE - 1)]

Part = tuple[np.ndarray, np.ndarray]  # features and labels


class Task(NamedTuple):
    parts: list[Part]  # training, validation and test
    circuit: sq.Model
    logits: Callable[[Any, Any], Any]  # of the head, from the network's and the features
    is_valid: Callable[[np.ndarray, np.ndarray], bool]  # of one row's features and labels
    epochs: int


def as_pairs(z: jax.Array) -> jax.Array:
    return jnp.stack([0 * z, z], -1)


def hierarchy(folder: Path) -> Task:
    """A circuit on the hierarchy's own tree is fitted to the labels alone, and constrained."""
    texts = [(folder / f"ImCLEF07A_{part}.arff").read_text() for part in ("Train", "Test")]
    names = texts[0].split("hierarchical")[1].split()[0].split(",")
    parts = []
    for text in texts:
        rows = [line.split(",") for line in text.split("@DATA")[1].split()]
        labels = [np.isin(names, row[-1].split("@")) for row in rows]
        parts.append((np.array([row[:-1] for row in rows], "f4") / 3.5 - 1, np.array(labels, "f4")))
    order = np.random.default_rng(0).permutation(len(parts[0][0]))
    train, validation = ([a[rows] for a in parts[0]] for rows in np.split(order, [9000]))
    parents = [name.rpartition("/")[0] for name in names]

    def below(name: str) -> list:
        children = [number for number, parent in enumerate(parents) if parent == name]
        return [[child, nested] if (nested := below(names[child])) else child for child in children]

    start = sq.compile(sq.regions.from_nested(below("")), sq.Categorical(2), width=2)
    fitted, _ = sq.fit(start, train[1], epochs=5, progress=False)
    pairs = np.array([(child, names.index(name)) for child, name in enumerate(parents) if name])
    circuit, _ = fitted.constrain(sq.constraints.clauses([(a, 0), (b, 1)] for a, b in pairs))

    def is_valid(_: np.ndarray, labels: np.ndarray) -> bool:
        return (labels[pairs[:, 0]] <= labels[pairs[:, 1]]).all()

    return Task([train, validation, parts[1]], circuit, lambda z, _: as_pairs(z), is_valid, 15)


def paths(folder: Path) -> Task:
    """The circuit is uniform over the edges and the ends at which every vertex has degree 0 or 2.

    An end counts as an edge. Logits of −inf fix the two ends, and rule out the removed edges.
    """
    features, labels = [], []
    for line in (folder / "test.data").read_text().split():
        removed, ends, path = (list(map(int, part.split("-"))) for part in line.split(",")[:3])
        features.append(np.r_[np.isin(range(len(EDGES)), removed), np.isin(range(SIDE**2), ends)])
        labels.append(np.isin(range(len(EDGES)), path))
    order = np.random.default_rng(0).permutation(len(labels))
    splits = np.split(order, [len(order) * 6 // 10, len(order) * 8 // 10])
    parts = [(np.array(features, "f4")[rows], np.array(labels, "f4")[rows]) for rows in splits]
    around = [
        [e for e, ends in enumerate(EDGES) if v in ends] + [len(EDGES) + v] for v in range(SIDE**2)
    ]
    rules = [
        [(variable, 1 - value) for variable, value in zip(own, values, strict=True)]
        for own in around
        for values in itertools.product((0, 1), repeat=len(own))
        if sum(values) not in (0, 2)
    ]
    first, *others = dict.fromkeys(itertools.chain(*around))
    tree = list(itertools.accumulate(others, lambda a, b: (a, b), initial=first))[-1]
    circuit = sq.circuit.build(sq.regions.from_nested(tree), sq.Categorical(2), width=1)
    ones = {layer: np.ones(shape, "f4") for layer, shape in circuit.weight_shapes.items()}
    uniform = sq.networks.from_circuit(circuit, ones)

    def logits(z: jax.Array, x: jax.Array) -> jax.Array:
        of_edges = as_pairs(z).at[..., 1].add(jnp.log(1 - x[:, : len(EDGES)]))
        ends = x[:, len(EDGES) :]
        return jnp.concatenate([of_edges, jnp.log(jnp.stack([1 - ends, ends], -1))], 1)

    def is_valid(x: np.ndarray, chosen: np.ndarray) -> bool:
        edges = {EDGES[e] for e in np.flatnonzero(chosen)}
        here, goal = np.flatnonzero(x[len(EDGES) :])
        while len(onward := [edge for edge in edges if here in edge]) == 1:
            edges.remove(onward[0])
            here = sum(onward[0]) - here
        return here == goal and not edges and not chosen @ x[: len(EDGES)]

    return Task(parts, uniform.constrain(sq.constraints.clauses(rules))[0], logits, is_valid, 30)


def compare(name: str, task: Task) -> None:
    train, validation, (x, y) = map(tuple, task.parts)
    count = y.shape[1]

    def sigmoids(network: eqx.Module, batch: Part) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(jax.vmap(network)(batch[0]), batch[1]).sum(1)

    def head_of(network: eqx.Module, x: np.ndarray) -> Any:
        return task.circuit.tilt(task.logits(jax.vmap(network)(x), x))

    def head(network: eqx.Module, batch: Part) -> jax.Array:
        spare = task.circuit.num_variables - count
        labels = jnp.pad(batch[1], [(0, 0), (0, spare)], constant_values=np.nan)
        return -head_of(network, batch[0]).log_prob(labels)

    for loss, epochs in (sigmoids, 100), (head, task.epochs):
        began = time.process_time()
        network = eqx.nn.MLP(x.shape[1], count, 256, 2, key=jax.random.key(0))
        options = {"epochs": epochs, "batch_size": 64, "learning_rate": 0.003, "progress": False}
        network, _ = sq.fit(network, train, validation=validation, loss=loss, **options)
        seconds = time.process_time() - began
        guess = jax.vmap(network)(x) > 0 if loss is sigmoids else head_of(network, x).mode()
        guess = np.asarray(guess, "f4")[:, :count]
        violations = 1 - np.mean(list(map(task.is_valid, x, guess)))
        print(
            f"| {name} | {loss.__name__} | {loss(network, (x, y)).mean():.2f} "
            f"| {(guess == y).all(1).mean():.1%} | {violations:.1%} | {seconds:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    print("| data | output | test nats | exact matches | violations | CPU s |")
    for make in paths, hierarchy:
        compare(make.__name__, make(parser.parse_args().folder))
