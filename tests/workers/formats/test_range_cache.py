import errno
import os

from workers.formats.source_reader import RangeCache
from workers.io.store import DISK


def read(cache, key, fetched):
    def fetch(out):
        fetched.append(key)
        out[:] = key.encode()
        return len(out)

    out = memoryview(bytearray(len(key)))
    assert cache.read_into(key, out, fetch) == len(key)
    return bytes(out).decode()


def kill(cache):
    os.close(cache._lock)


def test_a_range_is_fetched_once_by_a_node_and_its_restarted_workers(tmp_path):
    fetched = []
    first = RangeCache(tmp_path, "run")
    assert [read(first, key, fetched) for key in ("ab", "cde", "ab")] == ["ab", "cde", "ab"]
    kill(first)
    second, third = RangeCache(tmp_path, "run"), RangeCache(tmp_path, "run")
    second.close()
    assert read(third, "cde", fetched) == "cde"
    assert fetched == ["ab", "cde"]
    third.close()
    assert not list(tmp_path.iterdir())


def test_only_a_dead_runs_cache_is_swept(tmp_path):
    RangeCache(tmp_path, "alive")
    kill(RangeCache(tmp_path, "dead"))
    RangeCache(tmp_path, "new")
    assert sorted(path.name.rpartition("-")[2] for path in tmp_path.iterdir()) == ["alive", "new"]


def test_a_full_disk_costs_only_fetches_and_is_reported(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(DISK, "put", full)
    cache, fetched = RangeCache(tmp_path, "run"), []
    assert [read(cache, "ab", fetched) for _ in range(2)] == fetched == ["ab", "ab"]
    assert caplog.text.count("No space left") == 1


def test_a_worker_keeps_no_more_than_its_limit_even_after_a_restart(tmp_path):
    for keys in (("ab", "cd", "ef"), ("gh", "ij")):
        cache = RangeCache(tmp_path, "run", limit=5)
        assert [read(cache, key, []) for key in keys] == list(keys)
        kill(cache)
    assert sorted(path.read_text() for path in tmp_path.glob("*/*")) == ["ab", "cd"]
