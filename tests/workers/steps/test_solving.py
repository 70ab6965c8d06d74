"""A group's solver, on real gloo between threads."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

from workers.comm.channel import Channel
from workers.comm.group import Group
from workers.compress.grids import IntGrid
from workers.compress.hessian import Cholesky, factorize
from workers.compress.problem import MasksAndScales, SolverSettings
from workers.runtime.timeline import Timeline
from workers.steps import solving
from workers.steps.matrices import ProjectionStack
from workers.steps.solving import Guide
from workers.steps.statistics import Statistics

CPU = torch.device("cpu")
SETTINGS = SolverSettings(grid=IntGrid(bits=4, group_size=32))
COLUMNS = 416


@pytest.fixture(autouse=True)
def narrow_panels(monkeypatch):
    monkeypatch.setattr("workers.compress.hessian.PANEL", 24)
    monkeypatch.setattr(solving, "PANEL", 24)


def on_each(hosts, work):
    store = dist.HashStore()

    def one(rank):
        return work(Group(Channel(rank, len(hosts), store, hosts[rank], "test"), CPU, Timeline()))

    with ThreadPoolExecutor(len(hosts)) as pool:
        return list(pool.map(one, range(len(hosts))))


def inputs(seed=0):
    return torch.randn(900, COLUMNS, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("size", [2, 3])
def test_a_shared_factor_has_the_bits_of_one_workers_for_a_share_of_the_work(size):
    hessian = inputs().T @ inputs()
    in_place = {torch.ops.aten.baddbmm_: lambda _, a, b, **__: 2 * a[1] * a[2] * b[2]}

    def counted(by_panels):
        with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
            by_panels(factor := hessian[None].clone())
            return factor[0], counter.get_total_flops()

    alone, work = counted(Cholesky())
    torch.testing.assert_close(alone, torch.linalg.cholesky(hessian.flip(0, 1)).flip(0, 1).T)
    shared = on_each(["127.0.0.1"] * size, lambda g: counted(Cholesky(g.rank, size, g.broadcast)))
    assert all(torch.equal(factor, alone) for factor, _ in shared)
    assert (
        sum(own for _, own in shared) == work and max(own for _, own in shared) < 1.2 * work / size
    )


def test_all_members_raise_the_damping_together():
    hessians = torch.eye(COLUMNS).repeat(3, 1, 1)
    hessians[1, 30, 30] = -0.05
    hessians[2, 30, 30] = -50

    def dampings(group):
        return factorize(hessians, 0.01, False, Cholesky(group.rank, 3, group.broadcast)).damping

    assert on_each(["127.0.0.1"] * 3, dampings) == [[0.01, 0.1, None]] * 3


def test_a_group_shares_the_factorization_only_on_one_node_and_solves_alike_on_two():
    weight = inputs(7)[:400]
    task = SimpleNamespace(
        correction=True,
        model=SimpleNamespace(dtype=torch.float32),
        guidance={},
        guidance_folder=None,
    )
    projection = SimpleNamespace(name="down_proj", dtype=torch.float32)

    def solve(group):
        statistics = Statistics(COLUMNS, CPU, SETTINGS.needs)
        for seed in group.share_of(2):
            statistics.add(inputs(seed))
        statistics.gather_ranges(group)
        stack = ProjectionStack([projection], SETTINGS, weight, MasksAndScales(), None)
        solver = solving.GroupSolver(group, task, Guide(None, task, 0))
        return solver.solve(stack, statistics), group.channel.moved["sent"]

    ((alone, _),) = on_each(["127.0.0.1"], solve)
    near = on_each(["127.0.0.1", "127.0.0.1"], solve)
    far = on_each(["127.0.0.1", "127.0.0.2"], solve)
    assert all(torch.equal(each.quantized.dense(), far[0][0].quantized.dense()) for each, _ in near)
    assert near[0][0].error == pytest.approx(float(alone.error), rel=0.01)
    more = sum(sent for _, sent in near) - sum(sent for _, sent in far)
    assert more == pytest.approx(4 * COLUMNS * (COLUMNS + 24) / 2, rel=0.01)
