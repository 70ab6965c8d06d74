"""The tiers of activations, on a device with streams and on a plain CPU."""

import random
from contextlib import closing

import pytest
import torch

from tests.support.late_device import late_copier
from workers.errors import RunError
from workers.runtime.activations import ActivationStore, Priority, Tiers
from workers.runtime.copies import IdleMeter
from workers.runtime.table import RowIndex, RowTable, Span

UNIT = 4096  # bytes of `tensor`


def tensor(value):
    return torch.full((UNIT // 4,), float(value))


@pytest.fixture
def make(tmp_path):
    """`make(device, host)` is a store with room for so many tensors; on a CPU, `device` is None."""
    with closing((copier := late_copier({"in": 0.0002, "out": 0.0002})).streams):

        def store(device, host, folder=tmp_path):
            tiers = Tiers(folder, None if device is None else copier, IdleMeter())
            made = ActivationStore(tiers, host * UNIT)
            made.budgets["device"] = (device or 0) * UNIT
            return made

        yield store


def tiers(store, *keys):
    return [store.slot(key).tier if key in store else None for key in keys]


def test_each_tensor_goes_to_the_highest_tier_with_room(make, tmp_path):
    store = make(1, 1)
    for key in range(3):
        store.put(key, tensor(key))
    assert tiers(store, 0, 1, 2) == ["device", "host", "disk"]
    assert [int(store.take(key)[0]) for key in range(3)] == [0, 1, 2]
    assert store.tiers.copier.moved == {"to_host": 2 * UNIT, "to_device": 2 * UNIT}
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("device", [None, 0])
def test_what_has_not_changed_is_not_written_again(make, device):
    store = make(device, 0)
    store.put("old", {"kept": tensor(1), "changed": tensor(2), "replaced": tensor(3)})
    value = store.get("old")
    if device is not None:  # on a CPU a fetched tensor must not be changed
        value["changed"].add_(1)
    store.put("new", value | {"replaced": tensor(4)}, replacing="old")
    assert store.tiers.moved["to_disk"] == (4 if device is None else 5) * UNIT
    assert [int(each[0]) for each in store.get("new").values()] == [1, 2 + (device == 0), 4]
    assert "old" not in store


def test_a_value_takes_the_room_of_the_one_that_it_replaces(make):
    store = make(1, 0)
    store.put("input", tensor(1))
    store.put("output", store.get("input") + 1, replacing="input")
    assert tiers(store, "output") == ["device"]


def test_a_product_is_dropped_sooner_than_anything_goes_to_disk(make):
    store = make(1, 1)
    for key in "abc":
        store.put(key, tensor(1), Priority.RECOMPUTABLE)
    assert tiers(store, *"abc") == ["device", "host", None]
    for key in "def":
        store.put(key, tensor(2))
    assert tiers(store, *"abdef") == [None, None, "host", "device", "disk"]


def test_what_is_read_many_times_takes_the_device(make):
    store = make(2, 1)
    for key in "ab":
        store.put(key, tensor(ord(key)))
    for key in "xyz":
        store.put(key, tensor(0), Priority.HOT)
    assert tiers(store, *"abxyz") == ["disk", "host", "device", "device", "disk"]
    assert [int(store.get(key)[0]) for key in "ab"] == [97, 98]


@pytest.mark.parametrize("device", [None, 3])
def test_any_run_of_calls_keeps_the_values_and_the_budgets(make, tmp_path, device):
    draw = random.Random(0)
    store = make(device, 3)
    expected = {}
    for step in range(400):
        key, other = draw.randrange(12), draw.randrange(12)
        store.prefetch([other])
        if key in store and draw.random() < 0.5:
            assert [int(each[0]) for each in store.take(key)] == expected.pop(key)
            continue
        shared = store.get(other)[:1] if other in store else []
        expected[key] = [int(each[0]) for each in shared] + [step]
        store.put(key, [*shared, tensor(step)], priority := draw.choice(list(Priority)))
        assert key in store or priority is Priority.RECOMPUTABLE
    assert store.peak_bytes["host"] == 3 * UNIT and store.peak_bytes["disk"]
    assert store.peak_bytes["device"] == (device or 0) * UNIT
    store.clear()
    assert not list(tmp_path.iterdir())


def test_odd_tensors_come_back_from_disk_whole(make):
    value = {
        "fp8": torch.ones(3).to(torch.float8_e4m3fn),
        "empty": torch.ones(0, 4),
        "scalar": torch.tensor(True),
        "view": torch.arange(12).view(3, 4).T,
    }
    store = make(None, 0)
    store.put("odd", value)
    torch.testing.assert_close(store.get("odd"), value, rtol=0, atol=0)


def test_a_failed_spill_says_what_to_change(make, tmp_path):
    store = make(None, 0, tmp_path / "gone")
    store.put("lost", tensor(1))
    with pytest.raises(RunError, match="--scratch-dir"):
        store.get("lost")


@pytest.mark.parametrize(("device", "host"), [(None, 2), (9, 0), (2, 2), (0, 0)])
def test_a_table_gathers_and_adds_rows_in_any_tier(make, device, host):
    store = make(device, host)
    table = RowTable(store, page_bytes=UNIT)
    rows = torch.randn(6 * 64, 16)  # a page is 64 of them
    places = [table.append({"x": part.clone()}) for part in rows.split(32)]
    picked = torch.randperm(len(rows))[:100].sort().values
    counts = (picked // 64).bincount().cumsum(0).tolist()
    spans = [Span(page, *ends) for page, ends in enumerate(zip([0, *counts], counts, strict=False))]
    index = RowIndex(picked % 64)
    before = store.tiers.copier.moved["to_device"] if device is not None else 0
    assert torch.equal(table.gather("x", index, spans), rows[picked])
    if device is not None:
        assert store.tiers.copier.moved["to_device"] - before <= rows[picked].nbytes
    table.add("x", index, spans, torch.ones(100, 16))
    rows[picked] += 1
    assert torch.equal(torch.cat([table.take("x", place) for place in places]), rows)
