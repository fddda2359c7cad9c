import errno
import os
import stat
from pathlib import Path

import pytest

from tgi_server.utils.atomic_files import write_atomically, write_folder


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o400])
def test_a_replaced_file_keeps_its_mode_and_its_link(tmp_path, mode, private):
    (path := tmp_path / "file").write_text("old")
    path.chmod(mode)
    (tmp_path / "link").symlink_to(path)
    (tmp_path / ".file.draft").write_text("left by a crash")
    write_atomically(tmp_path / "link", b"new", private=private)
    assert path.read_text() == "new"
    assert mode_of(path) == mode
    assert (tmp_path / "link").is_symlink()
    assert sorted(os.listdir(tmp_path)) == ["file", "link"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_replaced_file_keeps_its_owner(tmp_path):
    (path := tmp_path / "file").touch()
    os.chown(path, 1234, 5678)
    write_atomically(path, b"new")
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


@pytest.mark.parametrize(
    ("private", "modes"), [(False, [0o644, 0o755, 0o644]), (True, [0o600, 0o700, 0o600])]
)
def test_new_files_are_private_or_follow_the_umask(tmp_path, private, modes):
    write_atomically(tmp_path / "file", b"", private=private)
    write_folder(tmp_path / "folder", {"file": b""}, private=private)
    assert [mode_of(tmp_path / name) for name in ("file", "folder", "folder/file")] == modes


def test_a_replaced_folder_keeps_its_modes(tmp_path):
    write_folder(folder := tmp_path / "folder", {"kept": b"1", "gone": b"1"})
    folder.chmod(0o750)
    (folder / "kept").chmod(0o640)
    write_folder(folder, {"kept": b"2"}, private=True)
    assert [mode_of(folder), mode_of(folder / "kept")] == [0o750, 0o640]
    assert os.listdir(tmp_path) == ["folder"]
    assert os.listdir(folder) == ["kept"]


def test_the_content_is_synced_before_the_rename_and_the_folder_after_it(tmp_path, monkeypatch):
    synced = []

    def note(descriptor):
        synced.append((Path(f"/proc/self/fd/{descriptor}").resolve().name, (tmp_path / "file").exists()))

    monkeypatch.setattr(os, "fsync", note)
    write_atomically(tmp_path / "file", b"new")
    assert synced == [(".file.draft", False), (tmp_path.name, True)]


def test_a_failed_write_leaves_the_old_content_and_no_temporary_file(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_folder(folder := tmp_path / "folder", {"file": b"old"})
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        write_atomically(folder / "file", b"new")
    with pytest.raises(OSError, match="No space"):
        write_folder(folder, {"file": b"new"})
    assert sorted(tmp_path.rglob("*")) == [folder, folder / "file"]
    assert (folder / "file").read_text() == "old"
