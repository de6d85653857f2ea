"""Colour transforms and patches lose nothing, and images go wherever rows do."""

import io
import tarfile

import jax
import numpy as np
import pytest

import squnitary as sq
from squnitary import experiments, images
from squnitary.experiments.config import Data

IMAGES = np.random.default_rng(0).integers(256, size=(40, 4, 6, 3), dtype=np.uint8)


def test_every_colour_comes_back():
    levels = np.r_[0:256:3, 1, 254].astype(np.uint8)
    colours = np.stack(np.meshgrid(levels, levels, levels), -1).reshape(-1, 3)
    changed = images.to_ycocg(colours)
    assert (changed.min(0) == 0).all() and tuple(changed.max(0) + 1) == images.YCOCG_STATES
    np.testing.assert_array_equal(images.from_ycocg(changed), colours)
    with pytest.raises(ValueError, match="by 255"):
        images.to_ycocg(IMAGES / 255)


def test_patches_come_row_by_row_and_go_back():
    patches = images.to_patches(IMAGES, 2)
    np.testing.assert_array_equal(patches[6 + 4], IMAGES[1, 2:4, 2:4])
    np.testing.assert_array_equal(images.from_patches(patches, 4, 6), IMAGES)
    with pytest.raises(ValueError, match="do not divide"):
        images.to_patches(IMAGES, 4)


def as_set(arrays):
    return {array.tobytes() for array in arrays}


def test_a_pass_gives_each_patch_once_and_augmented_ones_lie_in_their_image():
    plain = np.concatenate(list(images.Batches(IMAGES, 7, patch=2)))
    assert len(plain) == 240 and as_set(plain) == as_set(images.to_patches(IMAGES, 2))
    source = images.Batches(IMAGES[:1], 7, patch=2, flip=True, shift=1)
    found = as_set(np.concatenate([batch for _ in range(200) for batch in source]))
    crops = [IMAGES[0, r : r + 2, c : c + 2] for r in range(3) for c in range(5)]
    assert found == as_set(crops) | as_set(crop[:, ::-1] for crop in crops)


def test_a_whole_image_repeats_its_edge():
    source = images.Batches(IMAGES[:1, :, :, 0], shift=1)
    padded = np.pad(IMAGES[0, :, :, 0], 1, mode="edge")
    expected = as_set(padded[r : r + 4, c : c + 6] for r in range(3) for c in range(3))
    assert as_set(batch[0] for _ in range(100) for batch in source) == expected


def test_a_pass_resumes_from_its_state():
    first, second = (images.Batches(IMAGES, 16, flip=True, shift=2) for _ in range(2))
    list(first)
    running, resumed = iter(first), iter(second)
    next(running)
    resumed.set_state(running.get_state())
    np.testing.assert_array_equal(
        np.concatenate([*running, *first]), np.concatenate([*resumed, *second])
    )


def test_models_take_images_and_a_basis_for_each_channel():
    x = IMAGES[:, :2, :2] % [2, 3, 4]
    bases = [sq.Categorical(states) for states in (2, 3, 4)]
    start = sq.compile(sq.regions.quad_tree(2, 2, channels=3), bases, width=2)
    assert start.bases == tuple(bases) * 4
    model, _ = sq.fit(start, x, epochs=1, progress=False)
    np.testing.assert_array_equal(model.log_prob(x), model.log_prob(x.reshape(40, 12)))
    observed = np.broadcast_to(np.arange(2)[:, None, None] == 0, (1, 2, 2, 3))
    filled = model.complete(jax.random.key(0), x, observed)
    assert filled.shape == x.shape and (filled[:, 0] == x[:, 0]).all()
    with pytest.raises(ValueError, match="channels come first"):
        sq.regions.chow_liu(np.moveaxis(IMAGES, 3, 1))


def write_archive(path, pictures, suffix=".bin"):
    records = np.c_[
        np.zeros(len(pictures), np.uint8), np.moveaxis(pictures, 3, 1).reshape(-1, 3072)
    ]
    with tarfile.open(path, "w:gz") as archive:
        for name, part in zip(
            ["data_batch_2", "test_batch", "data_batch_1"],
            [records[4:8], records[8:], records[:4]],
            strict=True,
        ):
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}{suffix}")
            member.size = part.nbytes
            archive.addfile(member, io.BytesIO(part.tobytes()))


def test_an_experiment_reads_cifars_archive_and_trains_on_augmented_colour_patches(tmp_path):
    pictures = np.random.default_rng(0).integers(100, 120, (10, 32, 32, 3), dtype=np.uint8)
    archive = tmp_path / "cifar-10-binary.tar.gz"
    write_archive(archive, pictures)
    data = experiments.load_dataset(Data(path=str(tmp_path), validation=0))
    np.testing.assert_array_equal(data.train.read(), pictures[:8].reshape(8, -1))
    (tmp_path / "a.yaml").write_text(
        f"data: {{path: {archive}, validation: 2, color: ycocg, patch: 2, flip: true, shift: 1}}\n"
        "model: {width: 2, basis: {kind: cosine, size: 3, masses: histogram}}\n"
        f"fit: {{epochs: 2, progress: false}}\noutput: {tmp_path / 'run'}\n"
    )
    metrics = experiments.run(experiments.load(tmp_path / "a.yaml"))
    model = sq.load(tmp_path / "run" / "model.npz")
    assert tuple(basis.states for basis in model.bases) == images.YCOCG_STATES * 4
    nats = -model.log_prob(images.to_patches(images.to_ycocg(pictures[8:]), 2)).mean()
    assert metrics["test"]["nats"] == pytest.approx(float(nats), rel=1e-5)
    assert metrics["test"]["bits_per_dimension"] < 6
    write_archive(archive, pictures, suffix="")
    with pytest.raises(ValueError, match="binary version"):
        experiments.load_dataset(Data(path=str(archive)))


def test_an_experiment_takes_bases_from_data(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "data: {name: rings, rows: 2000}\nmodel: {width: 4, basis: {kind: from_data, size: 8}}\n"
        f"fit: {{epochs: 0, progress: false}}\noutput: {tmp_path / 'run'}\n"
    )
    assert experiments.run(experiments.load(tmp_path / "a.yaml"))["test"]["nats"] < 4
    first, second = sq.load(tmp_path / "run" / "model.npz").bases
    assert first.size == 8 and first.knots != second.knots
