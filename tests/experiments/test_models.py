import jax
import msgspec
import numpy as np
import pytest

import squnitary as sq
from squnitary.experiments import config, load_dataset
from squnitary.experiments.models import _graph, make_bases, new_model

IMAGES = np.random.default_rng(0).integers(0, 8, (50, 2, 4))


@pytest.fixture
def data(tmp_path):
    np.save(tmp_path / "x.npy", IMAGES)
    return load_dataset(config.Data(path=str(tmp_path / "x.npy")))


def test_every_kind_of_graph(data, tmp_path):
    sq.regions.save(sq.regions.chain(8), tmp_path / "graph.json")
    for given, expected in [
        ({"kind": "chain"}, sq.regions.chain(8)),
        ({"kind": "balanced_tree"}, sq.regions.balanced_tree(8)),
        ({"kind": "random_tree", "seed": 3}, sq.regions.random_tree(8, seed=3)),
        ({"kind": "chow_liu"}, sq.regions.chow_liu(data.train.read())),
        ({"kind": "quad_tree"}, sq.regions.quad_tree(2, 4)),
        ({"kind": "multi_split", "levels": 2}, sq.regions.multi_split(2, 4, levels=2)),
        ({"kind": "quad_graph"}, sq.regions.quad_graph(2, 4)),
        ({"kind": "poon_domingos", "step": 2}, sq.regions.poon_domingos(2, 4, step=2)),
        (
            {"kind": "file", "path": str(tmp_path / "graph.json")},
            sq.regions.load(tmp_path / "graph.json"),
        ),
    ]:
        assert _graph(msgspec.convert(given, config.Graph), data) == expected


def test_bases_take_what_is_left_out_from_the_data(data):
    sections = [
        {"kind": "categorical"},
        {"kind": "categorical", "states": 20},
        {"kind": "cosine", "size": 3},
        {"kind": "cosine", "size": 3, "masses": "histogram"},
        {"kind": "fourier", "size": 5},
        {"kind": "legendre", "size": 4, "low": -2.0},
        {"kind": "hermite", "size": 5},
        {"kind": "hermite", "size": 5, "center": 1.0, "scale": 2.0},
    ]
    given = msgspec.convert(sections, list[config.Basis])
    counts = np.bincount(data.train.read()[:, 3], minlength=8) + 1
    assert make_bases(given, data) == [
        sq.Categorical(8),
        sq.Categorical(20),
        sq.Cosine(8, 3),
        sq.Cosine(8, 3, tuple(counts)),
        sq.Fourier(5, -0.1 * 7, 7 + 0.1 * 7),
        sq.Legendre(4, -2, 7 + 0.1 * 7),
        sq.Hermite(5, 3.5, 3.5 / 3),
        sq.Hermite(5, 1, 2),
    ]
    with pytest.raises(ValueError, match="lists 2 bases for 8 variables"):
        make_bases(given[:2], data)


def test_a_list_of_graphs_is_a_mixture_with_the_compilers_options(data):
    graphs = msgspec.convert([{"kind": "chain"}, {"kind": "quad_tree"}], list[config.Graph])
    given = config.Model(graphs, width=[2, 3], input_width=4, dtype="float32")
    mixture = new_model(given, data, jax.random.key(0))
    expected = sq.circuit.build(
        sq.regions.quad_tree(2, 4), sq.Categorical(8), width=[2, 3], input_width=4
    )
    assert len(mixture.components) == 2
    assert (mixture.components[1].circuit, mixture.components[1].dtype) == (expected, np.float32)


@pytest.mark.parametrize(
    ("given", "kind"),
    [
        ({"kind": "monarch", "blocks": 2}, sq.layers.Monarch(2)),
        ({"kind": "low_rank", "rank": 2}, sq.layers.LowRank(2)),
    ],
)
def test_a_kind_of_sum(data, given, kind):
    section = {"graph": {"kind": "chain"}, "width": 4, "unitary": False, "sums": given}
    circuit = new_model(msgspec.convert(section, config.Model), data, jax.random.key(0)).circuit
    assert {circuit.layers[layer].kind for layer in circuit.blocks} == {kind}
