"""A pool that the driver takes for a node of H100s. One worker exists, and does rank 0's work."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from orchestrator.base.gpus import GIB
from orchestrator.base.settings import Resources
from orchestrator.cluster.pool import GroupsOf, InProcessPool, Ticket, WorkerSlot
from scripts.rehearse.host import HollowPool, HollowReader, HollowUploader
from scripts.rehearse.peers import MirrorChannel, MirrorGroup
from scripts.rehearse.tally import Tally
from workers.formats.source_reader import Listing
from workers.io.bucket import Bucket
from workers.passes.evaluation import EvaluationPass
from workers.passes.loop import BlockLoop
from workers.passes.sequential.role import SequentialPass
from workers.passes.sweep import Sweep, SweepPass
from workers.passes.without_data import FinitePass
from workers.runtime.call import Call, Result
from workers.runtime.device import Budget
from workers.worker import Worker

# Activations that do not fit the GPU stay in hollow host memory, as a disk would really be written.
_HOST_BYTES = 4096 * GIB
_SCRATCH_BYTES = 2 * GIB  # for shards. A job whose --host-memory makes it spill is refused.


class Rehearsed(BaseException):
    """Ends the job once its blocks have been counted. No handler of errors catches it."""


class HollowWorker(Worker):
    """Under `sequential` its peers are mirrors. In the other passes it stands for all workers.

    There each block has one owner, who takes all micro-batches through it as a lone worker does.
    """

    tally: ClassVar[Tally]
    workers: ClassVar[int]
    blocks: ClassVar[int]  # to calibrate

    def __init__(self, on_cpu: bool = False) -> None:
        super().__init__(on_cpu=on_cpu)
        self.timeline = self.tally.timeline
        self.tally.begin_attempt()
        self._answers: dict[str, Any] = {}

    def answer(self, rank: int, call: Call[Worker, Any]) -> Any:
        """Make the driver's call on this rank. Outside a role, all answer as rank 0 did."""
        if rank == 0 or (call.name == Worker.act.__name__ and self._stands_in(*call.args)):
            self._answers[call.name] = call.on(self)
        elif call.name == Worker.act.__name__:
            return None
        return self._answers[call.name]

    def hollow_source(self, listing: Listing) -> None:
        self.context.source_readers[listing.folder] = HollowReader(
            listing, None, self.context.scratch
        )

    def open_uploader(self, inbox: Path, bucket: Bucket | None) -> bool:
        context = self.context
        context.uploader = HollowUploader(inbox, context.scratch, None, context.copier)
        return True

    def assign(self, role: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.group = self.group.alone()
        if role is SequentialPass and self.workers > 1:
            channel = MirrorChannel(self.workers, self.device, self.tally)
            self.group = MirrorGroup(channel, self.device, self.timeline)
        args = [replace(a, owners=[0] * len(a.owners)) if isinstance(a, Sweep) else a for a in args]
        super().assign(role, args, kwargs)
        if isinstance(self._role, BlockLoop):
            vars(self._role)["run_block"] = partial(self._count_block, self._role.run_block)
            # No block is committed, as a restart would read its shards back, and they are empty.
            self.context.on_report = lambda _: None

    def _count_block(
        self, run_block: Callable[..., None], index: int, *args: Any, **kwargs: Any
    ) -> None:
        if index == self.blocks:
            raise Rehearsed
        with self.tally.counting(f"block {index}"):
            run_block(index, *args, **kwargs)

    def act(self, call: Call[Any, Any]) -> Any:
        if isinstance(self._role, FinitePass):
            return []  # it would only read gigabytes of zeros on the host
        name = self._part_of(call)
        with nullcontext() if name is None else self.tally.counting(name):
            return super().act(call)

    def _stands_in(self, call: Call[Any, Any]) -> bool:
        """Whether to make another rank's call. Rank 0 has taken all rows through the head."""
        return (
            not isinstance(self._role, BlockLoop)
            and call.name != SweepPass.backward_from_head.__name__
        )

    def _part_of(self, call: Call[Any, Any]) -> str | None:
        """The name under which a call is counted."""
        match self._role, call.name, call.args:
            case SweepPass(), "forward" | "backward", (index, *_):
                return f"sweep of block {index}"
            case SweepPass(), "backward_from_head", _:
                return "sweep of the head"
            case EvaluationPass(), "run_block", (index, _):
                return f"evaluation of block {index}"
            case EvaluationPass(), "score", _:
                return "evaluation of the head"
        return None


class HollowNode(InProcessPool):
    worker: HollowWorker

    def __init__(self) -> None:
        super().__init__()
        self.worker = HollowWorker()

    def start(self, resources: Resources, scratch: Path, groups_of: GroupsOf | None = None) -> None:
        """The worker starts alone, and the driver then finds as many like it as were asked for."""
        self.size = 1
        host = Budget.within(0, _HOST_BYTES, None, resources.host_memory).host
        super().start(resources.model_copy(update={"host_memory": host}), scratch)
        assert self.worker.context.copier is not None
        self.worker.context.copier.pool = HollowPool()
        size = self.size = self.worker.workers
        host_bytes, scratch_bytes = size * _HOST_BYTES, size * _SCRATCH_BYTES
        facts = replace(self.facts[0], host_bytes=host_bytes, scratch_bytes=scratch_bytes)
        self.facts = [facts] * size
        self.budgets *= size

    def slots(self) -> list[WorkerSlot]:
        return super().slots() * self.size

    def send(self, rank: int, call: Call[Worker, Result]) -> Ticket[Result]:
        relayed: Call[Any, Result] = Call(HollowWorker.answer, rank, call)
        return super().send(0, relayed)

    def serve(self, listing: Listing) -> None:
        self.worker.hollow_source(listing)
