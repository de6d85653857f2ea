import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from squnitary.experiments import config, load, reader

ROOT = Path(__file__).parents[2]
DIGITS = "data: {name: digits}\n"


@pytest.fixture
def read(tmp_path):
    def read(text, *overrides):
        (tmp_path / "run.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load(tmp_path / "run.yaml", overrides)

    return read


def test_a_configuration_survives_being_written(read, tmp_path):
    loaded = read(
        "data: {path: '1e3', shape: [2, 2], validation: 0.1}\n"
        "model: {basis: {kind: cosine, size: 2, masses: [1, 1e-9]}, memory_limit: .inf}"
    )
    reader.dump(loaded, tmp_path / "again.yaml")
    assert load(tmp_path / "again.yaml") == loaded


def test_a_configuration_is_written_as_utf8_in_any_locale(tmp_path):
    (tmp_path / "run.yaml").write_text(DIGITS + "output: runs/José", encoding="utf-8")
    code = (
        "from pathlib import Path; from squnitary.experiments import reader\n"
        "reader.dump(reader.load('run.yaml'), Path('resolved.yaml'))"
    )
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    environment = os.environ | ascii_locale
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)
    assert "runs/José".encode() in (tmp_path / "resolved.yaml").read_bytes()


def test_merge_keys_share_settings(read):
    bases = "[&a {kind: legendre, size: 3, low: 0}, {<<: *a, size: 5}]"
    loaded = read(DIGITS + f"model: {{basis: {bases}}}")
    assert [(basis.size, basis.low) for basis in loaded.model.basis] == [(3, 0), (5, 0)]


@pytest.mark.parametrize("level", ["{{<<: [*a{0}, *a{0}]}}", "[*a{0}, *a{0}]"])
def test_aliases_that_double_at_each_level_are_refused_at_once(read, level):
    entries = ["a0: &a0 {x: 1}"]
    entries += [f"a{i + 1}: &a{i + 1} {level.format(i)}" for i in range(100)]
    with pytest.raises(ValueError, match="run.yaml.*expand to more than 1,000,000 values"):
        read("\n".join(entries))
    with pytest.raises(ValueError, match="override.*expand to more than"):
        read(DIGITS, f"model={{{', '.join(entries)}}}")


def test_the_manual_lists_exactly_the_keys_and_their_choices():
    manual = (ROOT / "docs" / "configuration.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^\| `([a-z_.]+)` \|", manual, re.MULTILINE)) == set(reader.keys())
    words = {word for words in reader.keys().values() for word in words}
    assert {word for word in words if f"`{word}`" not in manual} == set()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(read, encoding):
    text = "# größe\r\n" + DIGITS + "fit:\r\n  learning_rate: 1e-3  \r\nmodel:\r\n"
    assert read(text.encode(encoding)).fit.learning_rate == 0.001


def test_overrides_reach_into_lists_and_leave_aliases_alone(read):
    text = DIGITS + "model:\n  graph: [&tree {kind: random_tree}, *tree]\nfit:\n"
    loaded = read(text, "model.graph.1.seed=7", "model.width=[2, 4]", "mesh.rows=2")
    assert [graph.seed for graph in loaded.model.graph] == [0, 7]
    assert (loaded.model.width, loaded.mesh.rows, loaded.output) == ([2, 4], 2, "runs/run")


@pytest.mark.parametrize(
    "text, message",
    [
        (DIGITS + "model:\n  widht: 3", "line 3: model.widht: unknown key. Did you mean width?"),
        (DIGITS + "epochs: 3", "line 2: epochs: unknown key. Did you mean fit.epochs?"),
        (DIGITS + "model:\n  width: [2,\n    0]", "line 4: model.width.1: expected int >= 1"),
        (DIGITS + "model: {unitary: no}", "The choices are true, false."),
        (DIGITS + "model: {graph: chain}", "Write {kind: chain}."),
        (DIGITS + "model: {graph: {kind: chain, levels: 1}}", "does not apply to the kind chain"),
        (DIGITS + "model: {basis: {kind: cosine}}", "model.basis: the key size is missing"),
        (DIGITS + "model: {}\nstart: {path: m.npz}", "Remove model, or start"),
        (
            "data: {name: digit}",
            "line 1: data.name: invalid value 'digit'. The choices are cifar10",
        ),
        (DIGITS + DIGITS, "line 2: invalid YAML: while constructing a mapping, found duplicate"),
        ("data:\n\tname: digits", "Line 2 has a tab"),
        ("data:\n  rows:\xa05\n  name: digits", "Line 2 has a no-break space"),
        ("data:\n\xa0\xa0name: digits", "Line 2 has a no-break space"),
        (DIGITS + "fit: {epochs: '5'}", "Write the number without quotes"),
        ("data: !!python/object:os.PathLike {}", "could not determine a constructor"),
        ("data: " + "[" * 1000, "nested more than 32 levels"),
        ("# größe\n".encode("cp1252"), "UTF-8"),
        ("data: &loop {<<: *loop}", "expand to more than"),
        ("", "must hold keys and values"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_mistake_is_named_with_its_place(read, text, message):
    with pytest.raises(ValueError, match=r"run\.yaml.*" + re.escape(message)):
        read(text)


def test_a_wrong_override_is_blamed_and_not_the_file(read):
    with pytest.raises(ValueError, match=r"^override fit.epochs=many: fit.epochs: expected int"):
        read(DIGITS + "fit: {epochs: 3}", "fit.epochs=many")
    with pytest.raises(ValueError, match="must look like"):
        read(DIGITS, "fit.epochs")


@given(
    st.sampled_from(sorted(reader.keys())),
    st.sampled_from(["0", "-1", "1.5", "x", "null", "[]", "[[1]]", "{}", "{1: 2}", "true", "{"]),
)
def test_any_override_loads_or_is_refused_in_one_line(key, value):
    try:
        loaded = load(ROOT / "configs" / "digits.yaml", [f"{key}={value}"])
    except ValueError as error:
        assert "\n" not in str(error) and key.split(".")[0] in str(error)
    else:
        assert isinstance(loaded, config.Config)
