import os

import pytest

from sparse_dit.text.files import atomic_path, read_text, write_atomic
from sparse_dit.text.parsing import read_yaml

TEXT = "un café à Kyoto 京都\nsecond line\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_every_way_of_saving_reads_the_same(tmp_path, encoding, mark, line_end):
    path = tmp_path / "text"
    path.write_bytes((mark + TEXT.replace("\n", line_end)).encode(encoding))
    assert read_text(path) == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("first\ncafé".encode("cp1252"), "line 2: not UTF-8 text; save the file as UTF-8"),
        (b"PK\x03\x04 a zip archive \0", "not a text file"),
        (b"x" * 101, "limit of 100 bytes"),
    ],
)
def test_what_cannot_be_read_safely_is_refused(tmp_path, data, message):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path / "text", max_bytes=100)


def test_writing_creates_folders_and_leaves_only_the_file(tmp_path):
    path = tmp_path / "new" / "folder" / "text.txt"
    write_atomic(path, TEXT)
    assert path.read_bytes() == TEXT.encode()
    assert list(path.parent.iterdir()) == [path]


def test_an_interrupted_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "clip.mp4"
    write_atomic(path, b"old")
    with pytest.raises(KeyboardInterrupt), atomic_path(path) as temporary:
        assert temporary.suffix == ".mp4"
        temporary.write_bytes(b"half")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_rewriting_keeps_links_and_permissions(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.write_text("old")
    target.chmod(0o640)
    link.symlink_to(target)
    write_atomic(link, "new")
    assert link.is_symlink()
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("new", 0o640)


def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="not a regular file"):
        write_atomic(tmp_path / "pipe", "text")
    with pytest.raises(ValueError, match="is a folder"):
        write_atomic(tmp_path, "text")


def test_yaml_is_read_from_inside_a_code_fence_and_keeps_one_in_a_value(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("```yaml\nmethod: pooled\n```\n")
    assert read_yaml(path) == {"method": "pooled"}
    path.write_text("prompt: |\n  ```\n  a fox\n  ```\n")
    assert read_yaml(path) == {"prompt": "```\na fox\n```\n"}
