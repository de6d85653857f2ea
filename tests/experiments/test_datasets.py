import functools
import gzip
import hashlib
import http.server
import struct
import threading

import numpy as np
import pytest

from squnitary.experiments import Data, datasets, load_dataset

IMAGES = np.random.default_rng(0).integers(0, 256, (30, 2, 3), dtype=np.uint8)
FLAT = IMAGES.reshape(30, 6)
CURVES = ("rings", "spiral")


def idx(images):
    return struct.pack(">4B3I", 0, 0, 8, 3, *images.shape) + images.tobytes()


def from_path(path, **options):
    return load_dataset(Data(path=str(path), **{"validation": 0} | options))


def test_digits_are_split_without_overlap_and_the_test_part_is_fixed():
    data, other = (load_dataset(Data(name="digits", seed=seed)) for seed in range(2))
    assert (len(data.train), len(data.validation), len(data.test)) == (1294, 143, 360)
    assert not set(data.train.index) & set(data.validation.index)
    assert set(data.validation.index) != set(other.validation.index)
    np.testing.assert_array_equal(data.test.read(), other.test.read())
    assert (data.shape, data.states) == ((8, 8), 17)


def test_a_subset_with_values_removed_keeps_its_test_rows_whole():
    data = load_dataset(Data(name="digits", rows=500, validation=0.2, missing=0.3))
    assert (len(data.train), len(data.validation)) == (400, 100)
    for part, share in [(data.train, 0.3), (data.validation, 0.3), (data.test, 0)]:
        assert np.isnan(part.read()).mean() == pytest.approx(share, abs=0.02)


def test_synthetic_sets_lie_on_their_curves():
    rings, spiral = (load_dataset(Data(name=name)).test.read() @ [1, 1j] for name in CURVES)
    assert np.std(np.abs(rings) - np.abs(rings).round()) == pytest.approx(0.1, abs=0.01)
    along = np.linspace(0, 1, 1000)
    distances = np.abs(spiral[:500, None] - 3 * along * np.exp(5j * np.pi * along)).min(axis=1)
    assert np.sqrt(np.mean(distances**2)) == pytest.approx(0.1, abs=0.015)


@pytest.mark.parametrize("name", ["{}-images-idx3-ubyte.gz", "{}-images.idx3-ubyte"])
def test_a_folder_of_idx_files(tmp_path, name):
    pack = gzip.compress if name.endswith(".gz") else bytes
    (tmp_path / name.format("train")).write_bytes(pack(idx(IMAGES[:20])))
    (tmp_path / name.format("t10k")).write_bytes(pack(idx(IMAGES[20:])))
    data = from_path(tmp_path, name="mnist")
    np.testing.assert_array_equal(np.vstack([data.train.read(), data.test.read()]), FLAT)
    assert (data.shape, data.states) == ((2, 3), 256)


@pytest.mark.parametrize(
    "array", [IMAGES, IMAGES[..., None], np.asfortranarray(FLAT), FLAT.astype(">f8")]
)
def test_npy_files_are_mapped_not_read(tmp_path, array):
    np.save(tmp_path / "x.npy", array)
    data = from_path(tmp_path / "x.npy", shape=(2, 3), test_path=str(tmp_path / "x.npy"))
    np.testing.assert_array_equal(data.train.read(), FLAT)
    assert not data.train.source.flags.writeable and len(data.test) == 30


def test_an_npy_file_that_is_cut_short_is_named(tmp_path):
    path = tmp_path / "x.npy"
    np.save(path, IMAGES)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="x.npy is cut short"):
        from_path(path)


def test_npz_files_name_their_parts(tmp_path):
    path = tmp_path / "x.npz"
    np.savez(path, x_train=FLAT[:20], y_train=[0], validation=FLAT[20:27], X_test=FLAT[27:])
    data = from_path(path, validation=None)
    assert (len(data.train), len(data.validation), len(data.test)) == (20, 7, 3)
    np.savez(path, x_train=FLAT[:20], x_val=FLAT[20:])
    np.testing.assert_array_equal(from_path(path, validation=None).validation.read(), FLAT[20:])
    np.savez(path, x_train=FLAT[:20], train=FLAT[20:])
    with pytest.raises(ValueError, match="two train arrays"):
        from_path(path)
    np.savez_compressed(path, FLAT)
    assert len(from_path(path).train) == 30
    np.savez(path, a=FLAT, b=FLAT)
    with pytest.raises(ValueError, match=r"holds \['a', 'b'\]. Name one array train"):
        from_path(path)
    np.savez(path, train=np.array([{}, {}]))
    with pytest.raises(ValueError, match="Object arrays"):
        from_path(path)


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("x.idx", idx(IMAGES)[:-1], "fewer values than its header"),
        ("x.idx", idx(IMAGES)[:9], "ends inside its header"),
        ("x.gz", gzip.compress(idx(IMAGES) + b"!"), "more values than its header"),
        ("x.gz", gzip.compress(idx(IMAGES))[:60], "damaged"),
        ("x.gz", gzip.compress(struct.pack(">4B2I", 0, 0, 8, 2, 2**30, 2**30)), "over the limit"),
        ("x.idx", gzip.compress(idx(IMAGES)), "add .gz"),
        ("x.csv", b"a,b\n1,2\n", "not an IDX file"),
        ("x.npy", b"a,b\n1,2\n3,4\n", "magic string"),
        ("x.npz", b"", "damaged"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        from_path(tmp_path / name)


def test_downloads_are_checked_and_kept(tmp_path, monkeypatch):
    content = gzip.compress(idx(IMAGES))
    for name in datasets.FILES:
        (tmp_path / name).write_bytes(content)
    monkeypatch.setenv("SQUNITARY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setitem(
            datasets.DOWNLOADS, "mnist", (address, dict.fromkeys(datasets.FILES, "0" * 32))
        )
        with pytest.raises(OSError, match="checksum is wrong.*data.path"):
            load_dataset(Data(name="mnist"))
        sums = dict.fromkeys(datasets.FILES, hashlib.md5(content).hexdigest())
        monkeypatch.setitem(datasets.DOWNLOADS, "mnist", (address, sums))
        load_dataset(Data(name="mnist"))
        server.shutdown()
    np.testing.assert_array_equal(load_dataset(Data(name="mnist")).test.read(), FLAT)
