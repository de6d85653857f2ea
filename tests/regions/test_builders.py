import math

import hypothesis.strategies as st
import numpy as np
import pytest
from hypothesis import given

from squnitary import regions
from squnitary.regions.unshare import count_paths

sides = st.integers(1, 13)


def scopes(graph):
    return [graph.scope(i) for i in range(len(graph.regions))]


def leaf_paths(graph):
    return [
        n for region, n in zip(graph.regions, count_paths(graph), strict=True) if region.variables
    ]


def test_small_trees_have_their_known_shapes():
    assert regions.chain(4) == regions.from_nested((((0, 1), 2), 3))
    assert regions.balanced_tree(5) == regions.from_nested((((0, 1), 2), (3, 4)))
    assert regions.quad_tree(2, 3) == regions.from_nested((((0, 1), (3, 4)), (2, 5)))
    assert regions.chain(1) == regions.quad_graph(1, 1) == regions.from_nested(0)


def test_a_random_tree_is_balanced_and_follows_its_seed():
    tree = regions.random_tree(33, seed=1)
    assert tree == regions.random_tree(33, seed=1) != regions.random_tree(33, seed=2)
    assert tree.heights[-1] == 6 and tree.num_variables == 33


@given(sides, sides)
def test_a_quad_tree_is_binary_and_shallow(height, width):
    tree = regions.quad_tree(height, width)
    assert tree.is_tree and len(tree.regions) == 2 * height * width - 1
    assert tree.heights[-1] == math.ceil(math.log2(height)) + math.ceil(math.log2(width))


def test_the_quad_tree_of_28_by_28_pairs_neighbours_and_holds_the_halves():
    tree_scopes = scopes(regions.quad_tree(28, 28))
    pixels = np.arange(784).reshape(28, 28)
    assert sorted(s for s in tree_scopes if len(s) == 2) == [(v, v + 1) for v in range(0, 784, 2)]
    for patch in pixels[:14], pixels[14:], pixels[:14, :14], pixels[14:, :14]:
        assert tuple(patch.ravel()) in tree_scopes


@given(sides, sides, st.integers(1, 4))
def test_every_image_region_is_a_rectangle(height, width, n):
    for graph in (
        regions.multi_split(height, width, levels=n),
        regions.quad_graph(height, width),
        regions.poon_domingos(height, width, step=n + 2),
    ):
        assert graph.num_variables == height * width
        for scope in scopes(graph):
            rows, columns = np.divmod(scope, width)
            assert (np.ptp(rows) + 1) * (np.ptp(columns) + 1) == len(scope)


@pytest.mark.parametrize("levels", range(4))
def test_each_level_of_a_multi_split_doubles_the_paths_to_a_pixel(levels):
    assert leaf_paths(regions.multi_split(8, 8, levels=levels)) == [2**levels] * 64


def test_a_quad_graph_shares_its_quarters():
    graph = regions.quad_graph(8, 8)
    assert len(graph.regions) == 64 + 5 * (16 + 4 + 1) and leaf_paths(graph) == [8] * 64


def test_poon_domingos_has_every_rectangle_and_every_cut():
    graph = regions.poon_domingos(3, 4)
    assert len(graph.regions) == math.comb(4, 2) * math.comb(5, 2)
    cuts = math.comb(4, 3) * math.comb(5, 2) + math.comb(4, 2) * math.comb(5, 3)
    assert sum(len(region.partitions) for region in graph.regions) == cuts


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (regions.chain, [0], "n must be an integer from 1"),
        (regions.balanced_tree, [2.0], "not 2.0"),
        (regions.random_tree, [10**9], "1,000,000"),
        (regions.quad_tree, [10**4, 10**4], "height × width"),
        (regions.multi_split, [4, 4, -1], "levels"),
        (regions.poon_domingos, [28, 28], "2,967,048 partitions.*larger step"),
    ],
)
def test_bad_sizes_are_refused(make, arguments, message):
    with pytest.raises(ValueError, match=message):
        make(*arguments)


def test_graphs_are_parts_of_a_nested_tree_and_take_the_unused_numbers():
    image = regions.multi_split(2, 2)
    graph = regions.from_nested((1, (image, image), regions.chain(1)))
    scopes = {graph.scope(region) for region in range(len(graph.regions))}
    assert {(1,), (0, 2, 3, 4), (0, 2), (0, 3), (5, 6, 7, 8), (5, 7), (9,)} <= scopes
    assert graph.num_variables == 10 and regions.from_nested(image) == image


@pytest.mark.parametrize("name", ["quad_tree", "multi_split", "quad_graph", "poon_domingos"])
def test_a_pixel_keeps_its_channels_together(name):
    grey = getattr(regions, name)(2, 3)
    colour = getattr(regions, name)(2, 3, channels=3)
    numbers = np.arange(18).reshape(6, 3)
    for region in range(len(grey.regions)):
        assert colour.scope(region) == tuple(numbers[list(grey.scope(region))].ravel())
