"""One behaviour on the local disk, memory://, TensorFlow's ram://, S3 and GCS."""

import errno
import itertools
import os
import random
import threading
from pathlib import Path

import pytest
import tensorflow as tf

from tfasr import storage
from tfasr.errors import StorageError

pytestmark = pytest.mark.slow


def write_folder(path, files):
    with storage.staged(path) as folder:
        for name, text in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(text)


def read_folder(path):
    with storage.local_copy(path) as folder:
        return {str(file.relative_to(folder)): file.read_text() for file in Path(folder).rglob("*") if file.is_file()}


def test_write_list_read_and_remove(root):
    assert not storage.exists(root)
    storage.make_dirs(root)
    for name in ("b/deep/ü [1].txt", "a.txt", "empty"):
        storage.write_text(storage.join(root, name), "old")
    storage.write_text(f"{root}/a.txt", "новый")
    storage.write_bytes(f"{root}/empty", b"")

    assert storage.list_dir(root) == ["a.txt", "b", "empty"]
    assert storage.read_text(f"{root}/a.txt") == "новый\n"
    assert storage.read_bytes(f"{root}/b/deep/ü [1].txt") == b"old"
    assert storage.read_bytes(f"{root}/empty") == b""
    assert [storage.is_dir(f"{root}/{name}") for name in ("b", "a.txt", "absent")] == [True, False, False]
    with storage.local_copy(f"{root}/a.txt") as copy:
        assert (Path(copy).name, Path(copy).read_text()) == ("a.txt", "новый")

    for name in ("a.txt", "b", "absent"):
        storage.remove(f"{root}/{name}")
    assert storage.list_dir(root) == ["empty"]


def test_a_large_file_is_seekable(root):
    data = random.Random(0).randbytes(2_500_000)
    storage.write_bytes(f"{root}/large", data)
    with storage.open_read(f"{root}/large") as file:
        assert file.seek(-10, os.SEEK_END) == len(data) - 10
        assert file.read(100) == data[-10:]
        file.seek(5)
        assert file.read(1_200_000) + file.read() == data[5:]


def test_missing_and_mistaken_paths_are_named(root):
    storage.write_text(f"{root}/folder/file", "kept")
    for action in (storage.read_bytes, storage.read_text, storage.list_dir, read_folder):
        with pytest.raises(StorageError, match=f"{root}/absent: there is no such file"):
            action(f"{root}/absent")
    with pytest.raises(StorageError, match="is a folder"):
        storage.read_text(f"{root}/folder")
    with pytest.raises(StorageError, match="not a folder"):
        storage.list_dir(f"{root}/folder/file")
    with pytest.raises(StorageError, match="a folder of that name is in the way"):
        storage.write_text(f"{root}/folder", "x")
    with pytest.raises(StorageError, match="a file of that name is in the way"):
        write_folder(f"{root}/folder/file", {"a": "x"})
    assert read_folder(root) == {"folder/file": "kept"}


def test_a_staged_folder_replaces_the_old_one_and_no_neighbour(root):
    write_folder(f"{root}/1", {"saved_model.pb": "old", "variables/stale": "old"})
    write_folder(f"{root}/10", {"saved_model.pb": "neighbour"})
    write_folder(f"{root}/1/", {"saved_model.pb": "new", "variables/data": "new"})
    assert read_folder(root) == {"1/saved_model.pb": "new", "1/variables/data": "new", "10/saved_model.pb": "neighbour"}


@pytest.mark.parametrize(
    ("failure", "raised", "message"),
    [
        (KeyboardInterrupt("stop"), KeyboardInterrupt, "stop"),
        (OSError(errno.ENOSPC, "No space left on device"), StorageError, "model.keras: No space left"),
    ],
)
def test_a_failed_write_leaves_the_old_file(root, failure, raised, message):
    storage.write_text(f"{root}/model.keras", "old")
    with pytest.raises(raised, match=message), storage.staged(f"{root}/model.keras") as temporary:
        assert temporary.endswith(".keras") and not os.path.exists(temporary)
        Path(temporary).write_text("half")
        raise failure
    assert read_folder(root) == {"model.keras": "old"}
    assert not os.path.exists(os.path.dirname(temporary))


def test_a_write_that_the_system_cuts_short_leaves_the_old_file(tmp_path):
    resource = pytest.importorskip("resource")
    (tmp_path / "file").write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 24, limits[1]))
    try:
        with pytest.raises(StorageError, match=r"Cannot write .*file: File too large"):
            storage.write_bytes(tmp_path / "file", bytes(1 << 25))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_folder(tmp_path) == {"file": "old"}


@pytest.mark.parametrize(("renames", "expected"), [(1, "old"), (2, "new")])
def test_ctrl_c_after_either_rename_leaves_a_local_folder(tmp_path, monkeypatch, renames, expected):
    def rename(source, target):
        os.replace(source, target)
        if next(calls) == renames:
            raise KeyboardInterrupt

    calls = itertools.count(1)
    write_folder(tmp_path / "model", {"file": "old"})
    monkeypatch.setattr(os, "rename", rename)
    with pytest.raises(KeyboardInterrupt):
        write_folder(tmp_path / "model", {"file": "new"})
    assert read_folder(tmp_path) == {"model/file": expected}


def test_a_write_in_progress_is_not_listed_and_an_empty_one_fails(tmp_path):
    with pytest.raises(StorageError, match="nothing was written"), storage.staged(tmp_path / "file"):
        assert storage.list_dir(tmp_path) == []


def test_links_and_pipes_are_written_through(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    storage.write_text(tmp_path / "link", "text")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").read_text() == "text"

    os.mkfifo(tmp_path / "pipe")
    writer = threading.Thread(target=storage.write_text, args=(tmp_path / "pipe", "a\nb"))
    writer.start()
    assert list(storage.read_lines(tmp_path / "pipe")) == ["a", "b"]
    writer.join()
    assert (tmp_path / "pipe").is_fifo()


def test_what_is_replaced_keeps_its_mode(tmp_path):
    write_folder(tmp_path / "model", {"variables/data": "old"})
    storage.write_text(tmp_path / "file", "old")
    modes = {"file": 0o400, "model": 0o700, "model/variables": 0o750, "model/variables/data": 0o640}
    for name, mode in modes.items():
        (tmp_path / name).chmod(mode)
    modes[storage.keep_copy(tmp_path / "file")] = modes["file"]
    write_folder(tmp_path / "model", {"variables/data": "new", "added": "new"})
    storage.write_text(tmp_path / "file", "new")
    assert {name: (tmp_path / name).stat().st_mode & 0o777 for name in modes} == modes


def test_a_copy_never_replaces_an_earlier_one(root):
    for text in ("first", "second"):
        storage.write_text(f"{root}/a.txt", text)
        storage.keep_copy(f"{root}/a.txt")
    assert read_folder(root) == {"a.txt": "second", "a.txt.bak": "first", "a.txt.2.bak": "second"}


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
def test_a_full_disk_under_tensorflow_is_explained(tmp_path):
    with (
        pytest.raises(StorageError, match=r"Cannot write \S*shard: No space left on device\.$"),
        storage.staged(tmp_path / "shard"),
        tf.io.TFRecordWriter("/dev/full") as writer,
    ):
        writer.write(bytes(1 << 20))
