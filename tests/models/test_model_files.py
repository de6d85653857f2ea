import json
import pickle
from dataclasses import dataclass
from pathlib import Path

import graphs
import hypothesis.strategies as st
import jax
import numpy as np
import oracle
import pytest
from hypothesis import given
from structured import free_model, odd_circuit, unitary_model

import squnitary as sq
from squnitary.bases import Basis, Continuous
from squnitary.models import archive
from squnitary.models.files import FileError, read

KEPT = Path(__file__).with_name("version_1.npz")  # never rewrite it: every release must open it
ROWS = [[0, 5, 0.3, -0.5, 1.5], [3, 0, 1.9, 2.2, -2.0], [1, 2, 1.0, 0.7, 0.1]]
LOG_PROBS = [-8.149994, -9.581972, -7.030731]  # from the NumPy oracle


@dataclass(frozen=True)
class Mirrored(Continuous):
    inner: Basis
    low: float = -np.inf
    high: float = np.inf
    tags: tuple = ()

    def __post_init__(self):
        object.__setattr__(self, "size", self.inner.size)

    def functions(self, x):
        return self.inner.functions(-x)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("files") / "model.npz"


def small(inputs=None):
    return unitary_model(sq.regions.chain(3), inputs or sq.Categorical(2), width=2)


def assert_identical(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for ours, theirs in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        assert ours.dtype == theirs.dtype
        assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()


def rewrite(path, change, source=KEPT):
    """Write a file again, with a change to its header or arrays."""
    with np.load(source, allow_pickle=False) as file:
        arrays = dict(file)
    header = json.loads(arrays["squnitary"].tobytes())
    change(header, arrays)
    np.savez(path, **arrays | {"squnitary": np.frombuffer(json.dumps(header).encode(), np.uint8)})


def test_the_first_format_still_opens():
    model, metadata = read(KEPT)
    np.testing.assert_allclose(model.log_prob(np.array(ROWS)), LOG_PROBS, atol=1e-4)
    assert metadata == {"columns": ["größe", "b", "c", "d", "e"]}


@given(graphs.circuits(), graphs.seeds, st.sampled_from(["complex64", "complex128", "float32"]))
def test_a_unitary_model_comes_back_bit_for_bit(path, circuit, seed, dtype):
    with jax.enable_x64(True):
        weights = oracle.random_weights(circuit, seed, real=dtype == "float32")
        model = sq.Model.from_layer_weights(circuit, weights, dtype=dtype)
        sq.save(model, path)
        assert_identical(sq.load(path), model)


@given(st.integers(1, 5), graphs.seeds)
def test_a_free_model_is_never_projected(path, variables, seed):
    model = free_model(odd_circuit(variables, seed), seed)
    sq.save(model, path)
    assert_identical(sq.load(path), model)


def test_a_drifted_model_is_projected_once(path):
    drifted = jax.tree.map(lambda w: 1.001 * w, small())
    sq.save(drifted, path)
    loaded, first = sq.load(path), path.read_bytes()
    assert_identical(loaded, drifted.project())
    sq.save(loaded, path)
    assert path.read_bytes() == first


def test_a_mixture_comes_back_with_its_metadata(path):
    other = unitary_model(sq.regions.from_nested((0, (1, 2))), sq.Categorical(2), width=1)
    mixture = sq.Mixture([small(), other, small()], [0.2, 0.3, 0.5])
    sq.save(mixture, path, metadata={"名前": [np.int64(1), np.inf, None], "text": "\udc80"})
    loaded, metadata = read(path)
    assert_identical(loaded, mixture)
    assert metadata == {"名前": [1, np.inf, None], "text": "\udc80"}


def test_the_file_has_the_name_given_and_one_entry_for_all_layers(tmp_path):
    model = unitary_model(sq.regions.chain(50), sq.Categorical(2), width=2)
    sq.save(model, str(tmp_path / "run 1.model"))
    assert [file.name for file in tmp_path.iterdir()] == ["run 1.model"]
    with np.load(tmp_path / "run 1.model", allow_pickle=False) as file:
        assert file.files == ["squnitary", "weights_0"]
        in_layer_order = [weight.ravel() for _, weight in sorted(model.layer_weights().items())]
        np.testing.assert_array_equal(file["weights_0"], np.concatenate(in_layer_order))


def test_a_users_basis_is_restored_only_from_the_class_handed_over(path):
    model = small(Mirrored(sq.Hermite(3, 1.5), tags=("a", (1, 2.5))))
    sq.save(model, path)
    with pytest.raises(FileError, match=r"sq.load\(path, bases=\[Mirrored\]\)"):
        sq.load(path)
    assert_identical(sq.load(path, bases=[Mirrored]), model)
    with pytest.raises(FileError, match="does not accept"):
        sq.load(path, bases=[type("Mirrored", (sq.Categorical,), {})])
    with pytest.raises(TypeError, match="basis classes"):
        sq.load(path, bases=[model.bases[0]])


def test_a_users_class_is_not_mistaken_for_the_builtin_one_of_its_name(path):
    own = dataclass(frozen=True)(type("Fourier", (sq.Fourier,), {}))
    sq.save(small([own(2), sq.Fourier(2), own(3)]), path)
    assert [type(basis) for basis in sq.load(path, bases=[own]).bases] == [own, sq.Fourier, own]


def test_double_precision_is_lost_only_on_request(path):
    with jax.enable_x64(True):
        sq.save(small(), path)
    with pytest.raises(ValueError, match='jax_enable_x64.*dtype="complex64"'):
        sq.load(path)
    assert_identical(sq.load(path, dtype="complex64"), small())
    with pytest.raises(ValueError, match="complex weights"):
        sq.load(path, dtype="float32")


def test_a_save_that_fails_leaves_the_old_file(path):
    path.write_bytes(b"old")
    for model, metadata, message in [
        (jax.tree.map(lambda w: w * np.nan, small()), None, "NaN"),
        (small(), {"when": object()}, "metadata must be JSON"),
        (small(Mirrored(sq.Hermite(2), tags=(1j,))), None, "Mirrored.tags, a complex"),
        ("model.npz", None, "takes a Model or a Mixture first"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            sq.save(model, path, metadata=metadata)
    assert path.read_bytes() == b"old"


def test_a_file_cut_anywhere_is_called_truncated(path):
    content = KEPT.read_bytes()
    for size in [*range(50), *range(50, len(content), 37), *range(len(content) - 30, len(content))]:
        path.write_bytes(content[:size])
        with pytest.raises(FileError, match="is truncated" if size else "is empty"):
            sq.load(path)


def test_a_changed_byte_is_reported_or_changes_nothing(path):
    content, model = KEPT.read_bytes(), sq.load(KEPT)
    for place in range(0, len(content), 13):
        path.write_bytes(content[:place] + bytes([content[place] ^ 0x15]) + content[place + 1 :])
        try:
            assert_identical(sq.load(path), model)
        except FileError as error:
            assert "is damaged" in str(error) or place >= len(content) - 22


def test_other_files_are_called_foreign(path):
    for content in (b"a,b\n1,2\n", pickle.dumps({"weights": 1}), b"\x93NUMPY\x01\x00"):
        path.write_bytes(content)
        with pytest.raises(FileError, match="is not a squnitary model: it starts with"):
            sq.load(path)
    np.savez(path, train=np.zeros(3))
    with pytest.raises(FileError, match="is not a squnitary model.*train.npy"):
        sq.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda h, a: h.update(version=4, models="new"), "newer squnitary.*version 4"),
        (lambda h, a: h["circuits"][0]["bases"][0].update(name="Haar"), "newer.*'Haar'"),
        (lambda h, a: h.pop("version"), "damaged.*no format version"),
        (lambda h, a: h["circuits"][0]["layers"].pop(0), "damaged.*no circuit"),
        (lambda h, a: h["models"][0].update(circuit=9), "damaged.*without a circuit"),
        (lambda h, a: a.pop("weights_1"), "damaged.*no entry 'weights_1'"),
        (lambda h, a: a.update(weights_0=a["weights_0"][1:]), "damaged.*expected"),
        (lambda h, a: a.update(weights_0=a["weights_0"].astype(object)), "damaged.*expected"),
        (lambda h, a: a.update(amplitudes=a["amplitudes"] * np.nan), "damaged.*NaN"),
        (lambda h, a: a.update(amplitudes=a["amplitudes"] * 0), "damaged.*zero throughout"),
        (lambda h, a: a.update(weights_1=a["weights_1"] * 0), "damaged.*zero throughout"),
        (lambda h, a: h["models"][0].update(unitary=False), "damaged.*alike"),
        (lambda h, a: [m.update(unitary=False) for m in h["models"]], "damaged.*unitary"),
        (lambda h, a: h.update(sequence_width=2), "damaged.*contradicts"),
        (lambda h, a: h.update(exponents=[0] * 9), "damaged.*contradicts"),
        (lambda h, a: h["circuits"][0]["layers"].append(["sum", 3, 1]), "damaged"),
        (lambda h, a: h["circuits"][0]["layers"][0].__setitem__(2, 1.5), "damaged"),
    ],
)
def test_newer_and_damaged_contents_are_told_apart(path, change, message):
    rewrite(path, change)
    with pytest.raises(FileError, match=message):
        sq.load(path)


@pytest.mark.parametrize("as_mixture", [False, True])
def test_no_edit_of_a_charge_loads(path, tmp_path, as_mixture):
    model = sq.compile(sq.regions.chain(3), sq.Categorical(2), width=2, total=1)
    sq.save(sq.Mixture([model] * 2) if as_mixture else model, tmp_path / "sound.npz")
    for field, lists in vars(model.circuit.charges).items():
        for number, entry in [(n, e) for n, own in enumerate(lists) for e in range(len(own))]:

            def edit(header, _, field=field, number=number, entry=entry):
                header["circuits"][0]["charges"][field][number][entry][0] += 1

            rewrite(path, edit, tmp_path / "sound.npz")
            with pytest.raises(FileError, match="damaged.*different charges"):
                sq.load(path)


def test_a_compressed_copy_from_a_big_endian_machine_opens(path):
    with np.load(KEPT) as file:
        np.savez_compressed(
            path, **{k: a.astype(a.dtype.newbyteorder(">")) for k, a in file.items()}
        )
    assert_identical(sq.load(path), sq.load(KEPT))


def test_the_limit_on_the_header_holds_both_ways(path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_HEADER_BYTES", 100)
    with pytest.raises(ValueError, match="the limit is 100"):
        sq.save(small(), path)
    with pytest.raises(FileError, match="too large"):
        sq.load(KEPT)
