"""What every writable store promises."""

import hashlib
from contextlib import closing
from functools import partial

import pytest
import torch

from workers.formats.shards import ShardWriter, save_shard
from workers.io import remote_folder
from workers.io.bucket import Bucket
from workers.io.file_server import DriverStore, FileClient, FileServer, JobFiles
from workers.io.store import DISK


@pytest.fixture(params=["disk", "driver", "bucket"])
def store(request, tmp_path):
    if request.param == "bucket":
        yield Bucket(f"{request.getfixturevalue('bucket').url}/a b#c", tmp_path)
        return
    with closing(FileServer("127.0.0.1", files=JobFiles(inbox=tmp_path))) as server:
        yield DISK if request.param == "disk" else DriverStore(FileClient(server.address))


def test_a_file_is_put_in_pieces_read_by_range_listed_and_deleted(store, tmp_path):
    store.put(tmp_path / "b", [b"abc", memoryview(b"defg")])
    store.put(tmp_path / "a", [], durable=True)
    assert store.list(tmp_path) == [tmp_path / "a", tmp_path / "b"]
    assert [store.stat(tmp_path / name).size for name in "ab"] == [0, 7]
    assert store.read(tmp_path / "b", 2, 3) == b"cde"
    assert store.read(tmp_path / "b", 5, 100) == b"fg"
    for _ in range(2):
        store.delete(tmp_path / "b")
    assert store.stat(tmp_path / "b") is None


def test_a_put_replaces_only_the_version_that_it_names(store, tmp_path):
    path = tmp_path / "index"
    store.put(path, [b"one"])
    first = store.stat(path)
    with pytest.raises(FileExistsError):
        store.put(path, [b"two"])
    store.put(path, [b"six"], replaces=first)
    with pytest.raises(FileExistsError):
        store.put(path, [b"ten"], replaces=first)
    assert store.read_all(path) == b"six"
    assert store.list(tmp_path) == [path]


def test_a_put_that_fails_leaves_the_old_file_and_no_draft(store, tmp_path):
    def pieces():
        yield b"half"
        raise OSError("no space left")

    path = tmp_path / "index"
    store.put(path, [b"whole"])
    with pytest.raises(OSError, match="no space"):
        store.put(path, pieces(), replaces=store.stat(path))
    assert store.read_all(path) == b"whole"
    assert store.list(tmp_path) == [path]


def test_a_large_range_comes_in_order_and_ends_with_the_file(store, tmp_path, monkeypatch):
    monkeypatch.setattr(remote_folder, "PIECE_BYTES", 7)
    data = bytes(range(100))
    store.put(tmp_path / "a", [data])
    assert store.read(tmp_path / "a", 3, 200) == data[3:]
    assert store.checksum(tmp_path / "a") == hashlib.sha256(data).hexdigest()


def test_a_shard_is_written_where_chmod_is_refused(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError("Operation not permitted")

    monkeypatch.setattr(type(tmp_path), "chmod", refuse)
    writer = ShardWriter(partial(save_shard, tmp_path), "model")
    writer.add("w", torch.ones(2))
    assert [tmp_path / shard.file for shard in writer.finish()] == DISK.list(tmp_path)
