"""Train a squared unitary circuit on scikit-learn's 8×8 digits, and ask it a few questions."""

import jax
import numpy as np

import squnitary as sq
from squnitary import experiments
from squnitary.training import score

LEVELS = 17
SHADES = np.array(list(" .:-=+*#%@"))


def independent_bits(train: np.ndarray, test: np.ndarray) -> float:
    """Test bits per dimension of one smoothed histogram per pixel."""
    counts = np.stack([np.bincount(pixel, minlength=LEVELS) for pixel in train.T]) + 0.5
    probabilities = counts / counts.sum(axis=1, keepdims=True)
    return -np.log2(probabilities[np.arange(train.shape[1]), test]).mean()


def show(images: np.ndarray | jax.Array) -> None:
    """Print images, (count, 64), side by side as characters."""
    shades = SHADES[np.asarray(images, int) * len(SHADES) // LEVELS].reshape(-1, 8, 8)
    for line in shades.transpose(1, 0, 2):
        print("  " + "   ".join("".join(row) for row in line).rstrip())


def main() -> None:
    experiments.use_compilation_cache()
    data = experiments.load_dataset(experiments.Data(name="digits", validation=0))
    assert data.test is not None
    train = data.train.read()
    test = data.test.read()

    graph = sq.regions.quad_tree(8, 8)
    model = sq.compile(graph, sq.Categorical(LEVELS), width=4, key=jax.random.key(0))
    print(f"Training {model.num_parameters:,} parameters on {len(train):,} digits.", flush=True)
    model, _ = sq.fit(model, train, key=jax.random.key(1))

    top_half = np.arange(64) < 32
    bits = score(model, test).bits_per_dimension
    print(f"\nTest bits per dimension     {bits:.3f}")
    print(f"  with independent pixels   {independent_bits(train, test):.3f}")
    print(f"log Z, from the weights     {float(model.log_norm()):.1e}")
    print(f"log p(first test image)     {float(model.log_prob(test[:1])[0]):.2f}")
    print(f"log p(its top half)         {float(model.log_marginal(test[:1], top_half)[0]):.2f}")
    print("\nTest images, then their top halves completed by exact sampling:\n")
    show(test[:7])
    print()
    show(model.complete(jax.random.key(2), test[:7], top_half))


if __name__ == "__main__":
    main()
