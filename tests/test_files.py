import pytest

from squnitary.files import replacing


def test_a_file_is_replaced_whole_and_keeps_its_permissions(tmp_path):
    path = tmp_path / "table.csv.gz"
    path.write_text("old")
    path.chmod(0o640)
    with replacing(path) as temporary:
        temporary.write_text("new")
        assert temporary.name.endswith(".csv.gz")
        assert path.read_text() == "old"
    assert path.read_text() == "new"
    assert path.stat().st_mode & 0o777 == 0o640
    assert list(tmp_path.iterdir()) == [path]


def test_an_interrupted_write_leaves_the_old_file_alone(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_link_is_written_through(tmp_path):
    link = tmp_path / "latest"
    link.symlink_to("run")
    with replacing(link) as temporary:
        temporary.write_text("new")
    assert link.is_symlink()
    assert (tmp_path / "run").read_text() == "new"


def test_a_place_that_cannot_hold_a_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing does not exist"):
        replacing(tmp_path / "missing" / "a.txt").__enter__()
    with pytest.raises(IsADirectoryError, match="is a folder"):
        replacing(tmp_path).__enter__()
