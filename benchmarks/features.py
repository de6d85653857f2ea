"""Every public query and command, on a small and a large input, each beside its own yardstick.

    python benchmarks/features.py [GROUP ...] [--only TEXT] [--sizes small large]

A time is the best of a few calls after the first, and its yardstick is timed in the same run. "The
rate" is that of JAX's 2048 × 2048 float32 product, with a complex multiply-add counted as 8.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import squnitary as sq
from squnitary.operators import pauli

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
ENOUGH = 0.25  # seconds of repeated calls
Work = Callable[[], object]


class Yardstick(NamedTuple):
    name: str
    work: Work
    factor: float = 1


class Row(NamedTuple):
    name: str
    work: Work
    beside: Yardstick


@cache
def seconds(work: Work) -> tuple[float, float]:
    """Of the first call, and of the best later one."""
    times = []
    while len(times) < 2 or (sum(times[1:]) < ENOUGH and len(times) < 30):
        began = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - began)
    return times[0], min(times[1:])


PRODUCT = partial(jax.jit(jnp.matmul), *[jnp.ones((2048, 2048))] * 2)
gradient = jax.jit(jax.grad(lambda model, x: model.log_prob(x).mean()))


def rate(flops: float) -> Yardstick:
    return Yardstick("its FLOPs at the rate", PRODUCT, flops / (2 * 2048**3))


def queries(is_large: bool) -> Iterator[Row]:
    """A quad tree over 12 × 12 values of 32 at batch 32, or over 24 × 24 of 128 at batch 512."""
    side, states, width, rows = (24, 128, 16, 512) if is_large else (12, 32, 8, 32)
    model = sq.compile(sq.regions.quad_tree(side, side), sq.Categorical(states), width=width)
    x = np.asarray(model.sample(KEY, rows), np.float32)
    holes = np.where(RNG.random(x.shape) < 0.05, np.nan, x)
    half = np.arange(side**2) < side**2 // 2
    flops = model.explain("log_prob", batch=rows).flops
    plain = Yardstick("`log_prob`", partial(model.log_prob, x))
    tangent = jax.jit(lambda m, x: jax.jvp(lambda m: m.log_prob(x), (m,), (m,)))
    yield Row("`log_prob`", plain.work, rate(flops))
    yield Row("its gradient", partial(gradient, model, x), rate(3 * flops))
    yield Row("its `jvp`", partial(tangent, model, x), plain)
    yield Row("`amplitude`", partial(model.amplitude, x), plain)
    yield Row("`log_norm`", model.log_norm, plain)
    yield Row("`log_marginal`, 5% missing", partial(model.log_marginal, holes), plain)
    yield Row("`log_conditional` of half", partial(model.log_conditional, x, half, ~half), plain)
    yield Row(
        "`log_box` on all variables",
        partial(model.log_box, x[:32] - 8, x[:32] + 8),
        plain._replace(factor=32 / rows),
    )
    yield Row("`leave_one_out`", partial(model.leave_one_out, x), plain)
    yield Row("`sample`", partial(model.sample, KEY, rows), plain)
    yield Row("`complete`, 5% missing", partial(model.complete, KEY, holes), plain)
    yield Row("`posterior(x).probs`, 5% missing", lambda: model.posterior(holes).probs, plain)
    mixture = sq.Mixture([model] * 4)
    yield Row(
        "`log_prob` of a mixture of 4", partial(mixture.log_prob, x), plain._replace(factor=4)
    )
    generated = sq.GeneratedModel(model)
    of_weights = Yardstick("the plain gradient", partial(gradient, model, x))
    yield Row("the gradient of a `GeneratedModel`", partial(gradient, generated, x), of_weights)
    weights = [np.asarray(stack).mT for stack in model.weights]
    factorise = Yardstick("NumPy's QR of its weights", lambda: list(map(np.linalg.qr, weights)))
    drifted = jax.tree.map(lambda w: w + 1e-3 * jnp.cos(1e3 * w.real), model)
    yield Row("`project`", partial(drifted.project), factorise)
    yield Row("`initialize`", partial(sq.initialize, model, np.tile(x, (8, 1))), factorise)
    yield Row("`compile`", lambda: sq.compile(model.circuit), factorise)
    yield Row("`check`", partial(sq.check, model), factorise)
    yield Row("`condition`", partial(model.condition, x[0], half), factorise)
    yield Row("`canonicalize`", partial(sq.canonicalize, model), factorise)
    yield Row("`compress` to half the width", partial(sq.compress, model, width // 2), factorise)
    yield Row("`grow` by a quarter", partial(sq.grow, model, width * 5 // 4), factorise)
    yield Row("`overlap`", partial(sq.networks.overlap, model, model), factorise)
    yield Row("`cuts`", partial(sq.networks.cuts, model), factorise)
    both = sq.constraints.clauses([[(0, 1), (side**2 - 1, 2)]])
    yield Row("`constrain` by a clause", partial(model.constrain, both), factorise)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.npz"
        plain_file = Yardstick(
            "`np.savez`", lambda: np.savez(path.with_stem("plain"), *model.weights)
        )
        yield Row("`save`", partial(sq.save, model, path), plain_file)
        yield Row(
            "`load`", lambda: (path.exists() or sq.save(model, path), sq.load(path)), plain_file
        )
    many = np.tile(x, (16, 1))
    yield Row(
        "`chow_liu`",
        partial(sq.regions.chow_liu, many),
        Yardstick("`np.corrcoef`", partial(np.corrcoef, many.T)),
    )
    steps = Yardstick("as many gradients", of_weights.work, 16)
    options = {"validation": False, "batch_size": rows, "initialize": False, "progress": False}
    yield Row("`fit`, 16 steps", partial(sq.fit, model, many, epochs=1, **options), steps)


def modes(is_large: bool) -> Iterator[Row]:
    """The lower half of 8 or 64 of scikit-learn's digits at 16 × 16, under a trained tree."""
    from scipy.ndimage import zoom
    from sklearn.datasets import load_digits

    images = zoom(load_digits().images * 15, (1, 2, 2), order=1).round().reshape(-1, 256)
    model = trained_on(images.tobytes())
    arguments = images[: 64 if is_large else 8], np.arange(256) < 128
    yield Row(
        "`mode`",
        partial(model.mode, *arguments),
        Yardstick("`complete`", partial(model.complete, KEY, *arguments)),
    )


@cache
def trained_on(images: bytes) -> sq.Model:
    start = sq.compile(sq.regions.quad_tree(16, 16), sq.Categorical(256), width=12)
    return sq.fit(start, np.frombuffer(images).reshape(-1, 256), epochs=3, progress=False)[0]


def sequences(is_large: bool) -> Iterator[Row]:
    """256 sequences of 128 of 27 symbols, at width 48 or 96."""
    width = 96 if is_large else 48
    chain = sq.SequenceModel(sq.Categorical(27), width=width)
    x = RNG.integers(27, size=(256, 128)).astype(np.float32)
    flops = 8 * x.size * width**2
    plain = Yardstick("`log_prob`", partial(chain.log_prob, x))
    yield Row("a sequence's `log_prob`", plain.work, rate(flops))
    yield Row("its gradient", partial(gradient, chain, x), rate(3 * flops))
    gaps = np.where(np.arange(128) % 32 == 5, np.nan, x)[:8]
    of_gaps = 16 * width**3 * (gaps.size + 26 * np.isnan(gaps).sum())
    yield Row("that gradient with gaps, 8 rows", partial(gradient, chain, gaps), rate(3 * of_gaps))
    yield Row("`log_next`", partial(chain.log_next, x), plain)
    yield Row("a sequence's `sample`", partial(chain.sample, KEY, 256, 128), plain)
    king = sq.constraints.regex(".*king.*", " abcdefghijklmnopqrstuvwxyz")
    by_hand = Yardstick("the plain recursion in NumPy", partial(futures_by_hand, chain))
    yield Row("`constrain` 40 symbols to hold a word", partial(chain.constrain, king, 40), by_hand)
    constrained, _ = chain.constrain(king, 40)
    free = Yardstick("`sample` with no constraint", partial(chain.sample, KEY, 256, 40))
    yield Row("its `sample`", partial(constrained.sample, KEY, 256), free)


def futures_by_hand(chain: sq.SequenceModel) -> np.ndarray:
    moves = np.zeros((5, 27), int)
    moves[:, 11] = 1
    moves[[1, 2, 3], [9, 14, 7]] = 2, 3, 4
    moves[4] = 4
    matrices = np.asarray(chain.matrices, complex)
    future = np.eye(chain.width) * (np.arange(5) == 4)[:, None, None]
    for _ in range(40):
        future = (matrices @ future[moves] @ matrices.conj().mT).sum(1)
    return future


def continuous(is_large: bool) -> Iterator[Row]:
    """A tree of width 16 over 8 variables at batch 256, or 64 at batch 4,096, in Legendre(32)."""
    count, rows = (64, 4096) if is_large else (8, 256)
    model = sq.compile(sq.regions.balanced_tree(count), sq.Legendre(32, 0, 1), width=16)
    x = RNG.random((rows, count)).astype(np.float32)
    holes = np.where(RNG.random(x.shape) < 0.1, np.nan, x)
    plain = Yardstick("`log_prob`", partial(model.log_prob, x))
    posterior = Yardstick("`posterior`", partial(model.posterior, holes))

    def of_all(summary: Callable) -> list:
        return [summary(variable) for variable in model.posterior(holes)]

    yield Row(
        "continuous `log_prob`", plain.work, rate(model.explain("log_prob", batch=rows).flops)
    )
    yield Row("continuous `sample`", partial(model.sample, KEY, rows), plain)
    yield Row("`posterior`, 10% missing", posterior.work, plain)
    yield Row("it and all its means", partial(of_all, lambda v: v.mean()), posterior)
    yield Row("it and all its medians", partial(of_all, lambda v: v.quantile(0.5)), posterior)
    some = Yardstick("`sample`", partial(model.sample, KEY, rows // 4))
    yield Row("`to_uniform`", partial(model.to_uniform, x[: rows // 4]), some)
    yield Row("`from_uniform`", partial(model.from_uniform, x[: rows // 4]), some)
    yield Row(
        "`from_data`",
        partial(sq.bases.from_data, x),
        Yardstick("`np.sort`", partial(np.sort, x, 0)),
    )


def binary(is_large: bool) -> Iterator[Row]:
    """A balanced tree over 16 binary variables at width 8, or over 48 at width 16."""
    count, width, rows = (48, 16, 256) if is_large else (16, 8, 32)
    model = sq.compile(sq.regions.balanced_tree(count), sq.Categorical(2), width=width)
    logits = RNG.normal(size=(rows, count, 2)).astype(np.float32)
    y = RNG.integers(2, size=(rows, count)).astype(np.float32)

    def loss(model: sq.Model, logits: np.ndarray) -> jax.Array:
        return model.tilt(logits).log_prob(y).sum()

    forward = Yardstick("the head's `log_prob`", partial(jax.jit(loss), model, logits))
    flops = model.explain("log_marginal", batch=rows).flops
    yield Row("a head's `log_prob`", forward.work, rate(flops))
    yield Row(
        "its gradient by weights and logits",
        partial(jax.jit(jax.grad(loss, (0, 1))), model, logits),
        forward,
    )
    yield Row("its `probs`", lambda: model.tilt(logits).probs, forward)
    yield Row("its `sample`", lambda: model.tilt(logits).sample(KEY), forward)
    yield Row("its `mode`", lambda: model.tilt(logits).mode(), forward)
    energy = sum(pauli(f"Z{i} Z{(i + 1) % count}") + pauli(f"X{i}") for i in range(count))
    norm = Yardstick("`log_norm`", model.log_norm)
    yield Row("`expectation` of a ring", partial(model.expectation, energy), norm)
    yield Row("`reduced_density` of two", partial(model.reduced_density, [3, 11]), norm)
    graph, wide = sq.regions.balanced_tree(32), 64 if is_large else 32
    charged = sq.compile(graph, sq.Categorical(2), width=wide, total=16)
    dense = sq.compile(graph, sq.Categorical(2), width=wide)
    x = np.asarray(charged.sample(KEY, 1024), np.float32)
    yield Row(
        f"`log_prob` with a total, width {wide}",
        partial(charged.log_prob, x),
        Yardstick("a dense one", partial(dense.log_prob, x)),
    )


def underflow(is_large: bool) -> Iterator[Row]:
    """A mixture of two classes as an MPS of 100 or 1,000 sites, grown to width 8, at batch 64."""
    sites = 1000 if is_large else 100
    classes = RNG.integers(4, size=(2, sites))
    roots = np.sqrt(np.where(np.eye(4)[classes] > 0, 0.9625, 0.0125))
    tensors = [np.einsum("cs,cd->csd", roots[:, site], np.eye(2)) for site in range(sites)]
    tensors[0], tensors[-1] = tensors[0].sum(0, keepdims=True), tensors[-1].sum(2, keepdims=True)
    grown = sq.grow(sq.networks.from_mps(tensors, dtype="complex64"), 8)
    random = sq.compile(grown.circuit, unitary=grown.unitary)
    x = classes[RNG.integers(2, size=64)].astype(np.float32)
    yield Row(
        "`log_prob` where units underflow",
        partial(grown.log_prob, x),
        Yardstick("random weights", partial(random.log_prob, x)),
    )


def commands(is_large: bool) -> Iterator[Row]:
    """New processes, on a table of 6 columns and 300 or 5,000 rows, with compiled programs kept."""
    rows = 5000 if is_large else 300
    numbers = RNG.normal(size=(rows, 5)).cumsum(1).round(2)
    table = pd.DataFrame(numbers, columns=list("abcde")).assign(
        f=np.where(numbers[:, 0] > 0, "p", "q")
    )
    with tempfile.TemporaryDirectory() as folder:
        table.mask(RNG.random(table.shape) < 0.1).to_csv(f"{folder}/t.csv", index=False)

        def run(*words: str) -> Work:
            command = [sys.executable, *words]
            return lambda: (
                subprocess.run(command, cwd=folder, check=True, capture_output=True).stdout
            )

        imports = Yardstick(
            "importing its libraries", run("-c", "import equinox, pandas, scipy.special")
        )
        for line in (
            "fit t.csv -o m.npz",
            "score m.npz t.csv",
            "impute m.npz t.csv",
            f"sample m.npz -n {rows}",
            "query m.npz a --given b=0..",
            "inspect m.npz",
        ):
            yield Row(
                f"`squnitary {line.split()[0]}`", run("-m", "squnitary", *line.split()), imports
            )


GROUPS = {
    group.__name__: group
    for group in (queries, modes, sequences, continuous, binary, underflow, commands)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"of {', '.join(GROUPS)}; by default all")
    parser.add_argument("--only", default="", help="the rows whose name holds this text")
    parser.add_argument(
        "--sizes", nargs="+", choices=["small", "large"], default=["small", "large"]
    )
    given = parser.parse_args()
    for name in given.groups or GROUPS:
        print(f"\n{GROUPS[name].__doc__}\n")
        print(
            "| work | yardstick |",
            " | ".join(f"{size}, ms | ×" for size in given.sizes),
            "| first call, s |",
        )
        print("|---|---|" + "--:|" * (2 * len(given.sizes) + 1))
        for rows in zip(*(GROUPS[name](size == "large") for size in given.sizes), strict=True):
            if given.only not in rows[0].name:
                continue
            cells = [rows[-1].name, rows[0].beside.name]
            for _, work, (_, yardstick, factor) in rows:
                best = seconds(work)[1]
                cells += [f"{1000 * best:,.1f}", f"{best / seconds(yardstick)[1] / factor:,.2f}"]
            first, best = seconds(rows[-1].work)
            print("|", " | ".join(cells), f"| {max(first - best, 0):.1f} |", flush=True)


if __name__ == "__main__":
    main()
