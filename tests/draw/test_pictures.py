from collections import Counter
from itertools import combinations
from xml.etree import ElementTree

import graphs
import numpy as np
import pytest
from hypothesis import given

import squnitary as sq
from squnitary.draw import circuit_svg


def elements(svg, tag="*"):
    return ElementTree.fromstring(svg).findall(f".//{{*}}{tag}")


def texts(svg, tag="text"):
    return [element.text for element in elements(svg, tag)]


def bounds(rectangle):
    x, y, width, height = (float(rectangle.get(name)) for name in ("x", "y", "width", "height"))
    return x, y, x + width, y + height


@given(graphs.circuits(4))
def test_a_small_circuit_has_a_separate_box_for_each_layer_and_a_line_for_each_edge(circuit):
    svg = circuit._repr_svg_()
    boxes = [bounds(group.find("{*}rect")) for group in elements(svg, "g")]
    assert len(boxes) == len(circuit.layers)
    assert len(elements(svg, "path")) == sum(len(layer.inputs) for layer in circuit.layers)
    for a, b in combinations(boxes, 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]


@pytest.mark.parametrize(
    "graph",
    [sq.regions.quad_graph(28, 28), sq.regions.poon_domingos(8, 8), sq.regions.chain(5000)],
    ids=repr,
)
def test_a_large_graph_fits_a_screen_and_a_notebook(graph):
    svg = graph._repr_svg_()
    page, *boxes = map(bounds, elements(svg, "rect"))
    assert page[2] < 1400 and page[3] < 720 and len(svg) < 2_000_000
    assert all(box[2] <= page[2] and box[3] <= page[3] for box in boxes)


def test_half_an_image_shows_two_mixed_layers_over_a_pure_and_a_pruned_half():
    circuit = sq.circuit.build(sq.regions.quad_tree(28, 28), sq.Categorical(256), width=16)
    scopes = map(circuit.scope, range(len(circuit.layers)))
    status = ["pure" if s[-1] < 392 else "pruned" if s[0] >= 392 else "mixed" for s in scopes]
    svg = circuit_svg(circuit, status)
    fills = Counter(rectangle.get("fill") for rectangle in elements(svg, "rect")[1:])
    assert sorted(fills.values()) == [2 + 1, 1174 + 1, 1174 + 1]  # with the legend's swatches
    labels = {"2 mixed", "1,174 pure", "#1173 Σ 16 over variables 0-391", "784 × input"}
    assert labels <= {*texts(svg)}
    with pytest.raises(ValueError, match="each of 2350 layers"):
        circuit_svg(circuit, status[1:])
    with pytest.raises(ValueError, match="gone"):
        circuit_svg(circuit, ["gone", *status[1:]])


def test_names_of_regions_stay_text():
    svg = sq.regions.from_partitions({"<b>R&D</b>\x07": [[0, 1]]})._repr_svg_()
    assert not elements(svg, "b") and texts(svg, "title")[-1].startswith("<b>R&D</b>")


@pytest.mark.parametrize(("witnesses", "shown"), [("all", "all"), ("one", "5")])
def test_a_multi_split_circuit_shows_its_edges_its_layer_numbers_and_its_witnesses(
    witnesses, shown
):
    graph = sq.regions.multi_split(4, 4)
    circuit = sq.circuit.build(graph, sq.Categorical(4), width=2, witnesses=witnesses)
    svg = circuit._repr_svg_()
    assert len(elements(svg, "path")) == sum(len(layer.inputs) for layer in circuit.layers)
    numbers = [text.split()[0] for text in texts(svg) if text.startswith("#")]
    assert numbers == [f"#{index}" for index in range(len(circuit.layers))]
    assert f"witnesses: {shown}" in texts(svg)


def test_a_region_of_an_image_shows_its_patch():
    graph = sq.regions.quad_tree(4, 4, channels=2)
    for index, group in enumerate(elements(graph._repr_svg_(), "g")):
        if graph.parts[index]:
            _, image, patch = (np.reshape(bounds(r), (2, 2)) for r in group.findall("{*}rect"))
            (left, top), (right, bottom) = np.rint(4 * (patch - image[0]) / (image[1] - image[0]))
            shown = np.arange(32).reshape(4, 4, 2)[int(top) : int(bottom), int(left) : int(right)]
            assert tuple(shown.ravel()) == graph.scope(index)
