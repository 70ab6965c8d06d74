"""A node with a disk of its own, played by pointing a listing at other folders."""

import os
import shutil
import socket
import time
from contextlib import closing
from dataclasses import replace
from fractions import Fraction
from itertools import product

import pytest
import torch
from safetensors.torch import load_file

from workers.errors import RunError, WorkerLost
from workers.formats import shards, source_reader
from workers.formats.checkpoint import Checkpoint
from workers.formats.source_reader import Listing, SourceReader
from workers.io import file_server
from workers.io.file_server import DriverStore, FileClient, FileServer, FileService, JobFiles
from workers.io.store import DISK, checksum, require_unchanged, stamp_of


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setattr(file_server, "PIECE_BYTES", 4096)
    files = JobFiles(
        {tmp_path / "model/model.safetensors"}, results=tmp_path / "out", inbox=tmp_path / "inbox"
    )
    with closing(FileServer("127.0.0.1", files=files)) as server:
        yield server


@pytest.fixture
def node(monkeypatch, tiny, tmp_path):
    """The model's folder, and the one that a worker finds under its name."""
    source, own = shutil.copytree(tiny(), tmp_path / "model"), tmp_path / "own"
    own.mkdir()
    read = DISK.read_into

    def there(path):
        return own / path.name if path.parent == source else path

    listing = Listing.of(Checkpoint(source), None)
    expected = {name: each.read() for name, each in listing.stored.items()}
    monkeypatch.setattr(source_reader, "stamp_of", lambda path: stamp_of(there(path)))
    monkeypatch.setattr(source_reader, "checksum", lambda path: checksum(there(path)))
    monkeypatch.setattr(
        source_reader, "require_unchanged", lambda path, was: require_unchanged(there(path), was)
    )
    monkeypatch.setattr(DISK, "read_into", lambda path, *a: read(there(path), *a))
    return listing, own, expected


@pytest.mark.parametrize(
    ("copy", "way"), [(None, "driver"), ("same", "local"), ("other", "driver")]
)
def test_a_local_copy_is_used_only_if_it_matches(server, node, tmp_path, caplog, copy, way):
    listing, own, expected = node
    if copy:
        data = bytearray((listing.folder / "model.safetensors").read_bytes())
        data[-1] ^= copy == "other"
        (own / "model.safetensors").write_bytes(data)
    files = SourceReader(listing, FileClient(server.address), tmp_path)
    checkpoint = files.checkpoint()
    assert all(torch.equal(checkpoint.read(name), value) for name, value in expected.items())
    assert set(files.read_bytes) == {way} and checkpoint.folder != listing.folder
    assert ("differs from the driver's" in caplog.text) == (copy == "other")


@pytest.mark.parametrize("way", ["driver", "local"])
def test_a_source_that_changes_while_it_is_read_stops_the_run(server, node, tmp_path, way):
    listing, own, expected = node
    file = listing.folder / "model.safetensors"
    if way == "local":
        file = shutil.copy(file, own / file.name)
    files = SourceReader(listing, FileClient(server.address), tmp_path)
    first, second, *_ = expected
    files.checkpoint().read(first)
    before = file.stat()
    time.sleep(0.02)  # a tick of the kernel's clock
    file.write_bytes(file.read_bytes()[:-4] + b"four")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(RunError, match=r"model\.safetensors changed during the run"):
        files.checkpoint().read(second)
    assert set(files.read_bytes) == {way}


def test_only_the_jobs_own_files_are_served(server, tmp_path):
    for name in ("model", "out", "inbox"):
        (tmp_path / name).mkdir()
    source, shard, mine = (tmp_path / n for n in ("model/model.safetensors", "out/a", "model/.env"))
    for path in (source, shard, mine):
        path.write_bytes(b"kept")
    (tmp_path / "inbox/link").symlink_to(mine)
    client = FileClient(server.address)
    store = DriverStore(client)
    assert store.read(source, 0, 9) == store.read(shard, 0, 9) == b"kept"
    others = [mine, tmp_path / "out/../model/.env", tmp_path / "inbox/link"]
    reads = [
        lambda path: store.read(path, 0, 9),
        lambda path: store.list(path.parent.parent),
        lambda path: client.call(FileService.checksum, path),
        lambda path: client.call(FileService.source_checksum, path, stamp_of(path)),
        store.stat,
    ]
    writes = [
        lambda path: store.put(path, [b"lost"], replaces=stamp_of(path)),
        lambda path: client.call(FileService.append, path, b"", 0),
        lambda path: client.call(FileService.commit, path, tmp_path / "inbox/a", None, False),
        store.delete,
    ]
    for request, path in (*product(reads, others), *product(writes, [*others, source, shard])):
        with pytest.raises(RunError, match="not one of this job's files"):
            request(path)
    # Nor is a request more than plain data.
    with pytest.raises(WorkerLost, match="no link"):
        client.call(FileService.heartbeat, Fraction(1), True)
    assert {path.read_bytes() for path in (source, shard, mine)} == {b"kept"}


@pytest.mark.parametrize("damaged", [0, 1, 99])
def test_shards_return_in_checked_pieces(server, tmp_path, monkeypatch, damaged):
    inbox, scratch, sizes = tmp_path / "inbox", tmp_path / "scratch", []
    inbox.mkdir(), scratch.mkdir()
    write = server.service.append

    def noisy(path, data, crc):
        sizes.append(len(data))
        return write(path, data[::-1] if len(sizes) <= damaged else data, crc)

    monkeypatch.setattr(server.service, "append", noisy)
    monkeypatch.setattr(shards.os, "access", lambda *_: False)
    writer = shards.ShardUploader(inbox, scratch, FileClient(server.address)).writer("model")
    monkeypatch.setattr(shards.os, "access", lambda *_: True)
    writer.add("w", weight := torch.randn(100, 100))
    if damaged == 99:
        with pytest.raises(WorkerLost, match="arriving damaged"):
            writer.finish()
        return
    (shard,) = writer.finish()
    assert torch.equal(load_file(inbox / shard.file)["w"], weight)
    assert max(sizes) == 4096 and sum(sizes) == shard.nbytes + 4096 * damaged
    assert not list(scratch.iterdir())


def test_the_file_server_serves_only_those_with_its_key(server):
    with socket.create_connection((server.address.host, server.address.port)):  # and stays silent
        with pytest.raises(WorkerLost, match="no link to the driver"):
            FileClient(replace(server.address, key=b"wrong")).call(FileService.zeros, 1)
        assert FileClient(server.address).call(FileService.zeros, 1) == b"\0"
