import errno
import os
import subprocess
import sys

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


WRITER = """
import sys
from squnitary.files import replacing
with replacing(sys.argv[1]) as temporary:
    temporary.write_text("theirs")
    print(flush=True)
    sys.stdin.read()
"""


def start_writer(path):
    """A process that is halfway through writing `path`, until its standard input closes."""
    command = [sys.executable, "-c", WRITER, path]
    writer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    writer.stdout.readline()
    return writer


def test_the_next_write_clears_up_after_a_killed_writer_and_spares_a_live_one(tmp_path):
    path = tmp_path / "a[1].txt"
    with start_writer(path) as live, start_writer(path) as killed:
        killed.kill()
        killed.wait()
        assert len(list(tmp_path.iterdir())) == 2
        with replacing(path) as temporary:
            temporary.write_text("ours")
        assert path.read_text() == "ours"
    assert live.returncode == 0
    assert path.read_text() == "theirs"
    assert list(tmp_path.iterdir()) == [path]


def test_two_writers_in_one_process_spare_each_other(tmp_path):
    path = tmp_path / "a.txt"
    with replacing(path) as first:
        first.write_text("first")
        with replacing(path) as second:
            second.write_text("second")
    assert path.read_text() == "first"


@pytest.mark.parametrize(
    "make_error",
    [
        lambda temporary: OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)),
        lambda temporary: OSError(errno.EACCES, f"cannot open {temporary}", str(temporary)),
        lambda temporary: OSError("8 requested and 0 written"),
    ],
)
def test_a_write_error_names_the_users_file(tmp_path, make_error):
    path = tmp_path / "a.txt"
    with pytest.raises(OSError) as caught, replacing(path) as outer, replacing(outer) as inner:
        raise make_error(inner)
    assert str(path) in str(caught.value)
    assert ".squnitary" not in str(caught.value)
    assert isinstance(caught.value, type(make_error(inner)))
    assert list(tmp_path.iterdir()) == []


def test_an_error_about_another_file_keeps_its_name(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent.txt"), replacing(tmp_path / "a.txt"):
        (tmp_path / "absent.txt").read_text()
