"""Starting workers that have GPUs. They run on threads here, with a stand-in for NCCL's probe."""

from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

from orchestrator import InputError
from orchestrator.base.settings import Resources
from orchestrator.cluster.pool import Ticket, WorkerPool, WorkerSlot
from workers.comm.channel import Channel
from workers.errors import WorkerLost
from workers.runtime.device import Budget
from workers.worker import Worker

HALVES = [[0, 1], [2, 3]]


class ThreadPool(WorkerPool):
    size = 4

    def __init__(self):
        super().__init__()
        self.threads = [ThreadPoolExecutor(1) for _ in range(self.size)]
        self.workers = []
        self.launches = 0
        self.restart()

    def slots(self):
        return [WorkerSlot(str(rank // 2), "127.0.0.1", 1) for rank in range(self.size)]

    def restart(self):
        self.close()
        self.workers = [Worker(on_cpu=True) for _ in range(self.size)]
        self.launches += 1

    def close(self):
        self.gather([self.submit(rank, Worker.close) for rank in range(len(self.workers))])

    def send(self, rank, call):
        return Ticket(self.threads[rank].submit(call.on, self.workers[rank]))

    def as_completed(self, tickets):
        labels = {ticket.handle: label for ticket, label in tickets.items()}
        return ((labels[each], each.result()) for each in as_completed(labels))


@pytest.fixture
def pool(monkeypatch):
    """`pool.probed` has the channels that tried NCCL, and `pool.faults` their outcome by size."""
    pool = ThreadPool()
    pool.probed, pool.faults = [], {}
    on_a_cpu = Worker.connect

    def connect(worker, *where):
        on_a_cpu(worker, *where)
        return True

    def probe(channel, _):
        pool.probed.append(channel)
        if isinstance(fault := pool.faults.get(channel.size), Exception):
            raise fault
        return fault

    monkeypatch.setattr(Worker, "connect", connect)
    monkeypatch.setattr(Channel, "use_nccl", probe)
    monkeypatch.setattr(Budget, "of", lambda *_: Budget((80 - len(pool.probed)) << 20, 1 << 20))
    yield pool
    pool.close()


def test_a_groups_communicator_is_made_before_the_budget_is_taken(pool, tmp_path):
    pool.start(Resources(), tmp_path, lambda _: HALVES)
    assert [channel.size for channel in pool.probed] == [4] * 4 + [2] * 4
    assert [budget.device >> 20 for budget in pool.budgets] == [80 - 8] * 4
    for rank, worker in enumerate(pool.workers):
        assert worker.group.subgroup(HALVES[rank // 2]).channel in pool.probed
    assert len(pool.probed) == 8 and not pool.notices


@pytest.mark.parametrize(("fault", "launches"), [("no route", 1), (WorkerLost("no route"), 2)])
def test_a_failed_probe_is_reported_and_not_repeated(pool, tmp_path, fault, launches):
    pool.faults[4] = fault
    pool.start(Resources(), tmp_path, lambda _: HALVES)
    assert pool.launches == launches
    pool.restart()
    pool.probed.clear()
    pool.start(Resources(), tmp_path, lambda _: HALVES)
    assert [channel.size for channel in pool.probed] == [2] * 4  # each node's group still has NCCL
    (notice,) = pool.notices
    assert "through gloo" in notice and "among all workers" in notice and "no route" in notice


@pytest.mark.parametrize("off", ["off", "OFF", False])
def test_nccl_off_starts_no_nccl(pool, tmp_path, off):
    pool.start(Resources.parse({"nccl": off}), tmp_path, lambda _: HALVES)
    assert not pool.probed and not pool.notices


def test_nccl_is_on_or_off():
    with pytest.raises(InputError, match="nccl: input should be 'on' or 'off'"):
        Resources.parse({"nccl": "gloo"})


def test_a_run_names_its_segments_groups_at_the_start(cluster, run, tiny, monkeypatch):
    start = WorkerPool.start
    named = []

    def noting(pool, resources, scratch, groups_of):
        named.append(groups_of(pool.nodes))
        start(pool, resources, scratch, groups_of)

    monkeypatch.setattr(WorkerPool, "start", noting)
    run(tiny(layers=2), workers=2, segments=2, nccl="off")
    assert named == [[[0], [1]]]
