import json
from pathlib import Path

import graphs
import pytest
from hypothesis import given

import squnitary as sq

FILES = sorted(Path(__file__).with_name("cirkit").glob("*.json"))


def partitions(content):
    scope = {int(name): sorted(entry["scope"]) for name, entry in content["regions"].items()}
    return sorted((scope[p["output"]], [scope[i] for i in p["inputs"]]) for p in content["graph"])


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_what_cirkit_wrote_loads_builds_and_saves(path, tmp_path):
    content = json.loads(path.read_text())
    graph = sq.regions.load(path)
    assert {graph.name(i): list(graph.scope(i)) for i in range(len(graph.regions))} == {
        name: sorted(entry["scope"]) for name, entry in content["regions"].items()
    }
    assert sq.check(sq.circuit.build(graph, sq.Categorical(16), width=2)).u4
    assert sq.check(sq.circuit.build(graph, sq.Categorical(16), width=2, witnesses="one")).unitary
    sq.regions.save(graph, tmp_path / "saved.json")
    assert partitions(json.loads((tmp_path / "saved.json").read_text())) == partitions(content)


@given(graphs.trees() | graphs.non_structured())
def test_a_saved_graph_loads_equal(tmp_path_factory, graph):
    path = tmp_path_factory.getbasetemp() / "graph.json"
    sq.regions.save(graph, path)
    assert sq.regions.load(path) == graph


SCOPES = [[0, 1, 2], [0, 1], [0], [1], [2]]


def text(graph=((0, [1, 4]), (1, [2, 3])), roots=("0",), scopes=SCOPES):
    regions = {str(i): {"scope": scope} for i, scope in enumerate(scopes)}
    entries = [{"output": output, "inputs": inputs} for output, inputs in graph]
    return json.dumps({"regions": regions, "roots": roots, "graph": entries})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_saved_by_windows_editors_load(encoding, tmp_path):
    (tmp_path / "g.json").write_text(text() + "\r\n", encoding=encoding)
    assert sq.regions.load(tmp_path / "g.json") == sq.regions.chain(3)


BROKEN = {
    "cycle: 0 → 1 → 0": text([(0, [1, 4]), (1, [0, 3])]),
    "region 0 overlaps: its parts 1 and 3 both hold variable 1": text([(0, [1, 3, 4])]),
    "region 0 into 2, 4 leaves a gap: no part holds variable 1": text([(0, [2, 4])]),
    "holds variable 2, outside": text([(0, [1, 4]), (1, [2, 3, 4])]),
    'Entry 1 of "graph" names the unknown region 9': text([(0, [1, 4]), (1, [2, 9])]),
    "root is the unknown region 7": text(roots=["7"]),
    "2 roots": text(roots=["0", "1"]),
    "Region 2 is not below the root": text([(0, [1, 4])]),
    "Region 0 needs a scope.*but has 0.5": text([], scopes=[[0.5]]),
    "key '2' appears twice": text().replace('"3":', '"2":'),
    "not a cirkit region graph.*`regions`": "{}",
    "cannot be read as JSON.*line 1": text()[:-9],
    "cannot be read as JSON": "[" * 100_000,
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_file_is_refused_with_its_name_and_cause(message, tmp_path):
    (tmp_path / "broken.json").write_text(BROKEN[message])
    with pytest.raises(ValueError, match=f"broken.json.*{message}"):
        sq.regions.load(tmp_path / "broken.json")


def test_a_chain_too_long_for_the_format_leaves_the_old_file(tmp_path):
    (tmp_path / "g.json").write_text("old")
    with pytest.raises(ValueError, match="lists every scope in full"):
        sq.regions.save(sq.regions.chain(7_100), tmp_path / "g.json")
    assert (tmp_path / "g.json").read_text() == "old"
