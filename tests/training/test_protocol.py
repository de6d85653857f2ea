"""A model type of the user's own gets `fit`, `score`, `initialize`, checkpoints and files."""

import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest

import squnitary as sq
from squnitary.models.files import FileError
from squnitary.training import score

QUIET = {"progress": False}
RNG = np.random.default_rng(0)
ROWS = np.column_stack(
    [RNG.choice(2, (200, 2), p=[0.8, 0.2]), RNG.choice(3, 200, p=[0.1, 0.2, 0.7])]
)
KEPT = Path(__file__).with_name("version_3.npz")  # never rewrite it: every release must open it


class WithDie(sq.models.Trainable):
    """A circuit of two variables, and a die whose faces are tilted by free logits."""

    pair: sq.Model
    amplitudes: jax.Array
    logits: jax.Array
    faces: jax.Array  # integers, which nothing trains
    name: tuple = eqx.field(static=True)

    unitary_fields = ("amplitudes",)

    def __init__(self, faces):
        self.pair = sq.compile(sq.regions.chain(2), sq.Categorical(2), width=2)
        self.amplitudes = jnp.full(faces, faces**-0.5)
        self.logits = jnp.zeros(faces)
        self.faces = jnp.arange(faces)
        self.name = "die", faces

    def log_prob(self, x):
        logs = jax.nn.log_softmax(jnp.log(self.amplitudes**2) + self.logits)
        return self.pair.log_prob(x[:, :2]) + (logs * (x[:, 2:] == self.faces)).sum(1)

    def validate(self, x):
        if not np.isin(x[:, 2], self.faces).all():
            raise ValueError("the die has no such face")

    def start_from(self, rows, weights, rng):
        return eqx.tree_at(lambda m: m.pair, self, self.pair.start_from(rows[:, :2], weights, rng))


def probabilities(model, rows):
    die = np.asarray(model.amplitudes) ** 2 * np.exp(model.logits)
    return oracle.joint(model.pair)[rows[:, 0], rows[:, 1]] * (die / die.sum())[rows[:, 2]]


def test_it_is_started_trained_scored_and_resumed(tmp_path):
    options = {"epochs": 40, "validation": False, **QUIET}
    model, history = sq.fit(WithDie(3), ROWS, **options)
    assert history.start == "initialized" and np.abs(model.logits).max() > 0.01
    assert np.linalg.norm(model.amplitudes) == pytest.approx(1, abs=1e-6)
    assert sq.check(model.pair).u3_error < 1e-5
    nats = -np.log(probabilities(model, ROWS)).mean()
    parts = [np.unique(part, axis=0, return_counts=True)[1] / 200 for part in np.hsplit(ROWS, [2])]
    assert nats == pytest.approx(-sum(p @ np.log(p) for p in parts), abs=0.01)
    assert score(model, ROWS).bits_per_dimension == pytest.approx(nats / 3 / np.log(2), rel=1e-5)
    assert history.train[-1] == pytest.approx(nats, rel=1e-5)

    options["checkpoint"] = tmp_path / "run.npz"
    sq.fit(WithDie(3), ROWS, callback=lambda *_: True, **options)
    resumed = sq.fit(WithDie(3), ROWS, **options)
    assert resumed[1] == history and eqx.tree_equal(resumed[0], model)
    with pytest.raises(ValueError, match="Row 1 of train: the die has no such face"):
        sq.fit(model, [[0, 0, 0], [0, 0, 3]], **QUIET)


def test_a_start_that_changes_what_is_not_trained_is_refused():
    class Renumbered(WithDie):
        def start_from(self, rows, weights, rng):
            return eqx.tree_at(lambda m: m.faces, self, self.faces[::-1])

    with pytest.raises(ValueError, match="only a model's floating-point arrays"):
        sq.fit(Renumbered(3), ROWS, **QUIET)


def test_a_file_gives_it_back_to_whoever_names_its_class(tmp_path):
    model = sq.initialize(WithDie(3), ROWS)
    assert oracle.joint(model.pair)[0, 0] > 0.5
    sq.save(model, tmp_path / "die.npz")
    assert eqx.tree_equal(sq.load(tmp_path / "die.npz", models=[WithDie]), model, typematch=True)
    with pytest.raises(FileError, match=r"models=\[WithDie\]"):
        sq.load(tmp_path / "die.npz")
    with pytest.raises(FileError, match="WithDie has the fields"):
        sq.load(tmp_path / "die.npz", models=[type("WithDie", (sq.models.Trainable,), {})])
    with pytest.raises(TypeError, match="the field logits, a function.*its own record"):
        sq.save(eqx.tree_at(lambda m: m.logits, model, lambda: 0), tmp_path / "die.npz")


def test_the_third_format_still_opens():
    model = sq.load(KEPT, models=[WithDie])
    assert model.name == ("die", 3)
    np.testing.assert_allclose(model.amplitudes, [0.48, 0.6, 0.64])
    np.testing.assert_allclose(oracle.joint(model.pair), oracle.joint(WithDie(3).pair), atol=1e-6)


def test_a_sequence_model_in_a_module_keeps_each_row_of_its_matrix_orthonormal():
    module = {"chain": sq.SequenceModel(sq.Categorical(2), width=3), "bias": jnp.zeros(())}
    stepper = sq.training.Stepper(
        "landing_pc", loss=lambda m, x: x * m["chain"].transition[0, 0].real
    )
    batch = sq.training.Batch(np.ones((4, 8), "f"), np.ones((4, 8), bool))
    (moved, _), losses, _ = stepper.run(stepper.begin(module), batch, None, np.full(4, 0.1, "f"), 4)
    transition = np.asarray(moved["chain"].transition)
    np.testing.assert_allclose(transition @ transition.conj().T, np.eye(3), atol=1e-5)
    assert losses[3] < losses[0] - 0.1


def test_compile_and_fit_need_none_of_the_libraries_for_files():
    program = """
import sys
sys.modules.update(dict.fromkeys(["msgspec", "clevercsv", "pooch", "ruamel", "ruamel.yaml"]))
import squnitary as sq
model = sq.compile(sq.regions.chain(1), sq.Categorical(2), width=1)
_, history = sq.fit(model, [[0], [1], [1], [1]], epochs=1, progress=False)
assert history.train[-1] < 0.69, history
try:
    sq.save
except ImportError:
    print("blocked")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "blocked\n"), done.stderr
