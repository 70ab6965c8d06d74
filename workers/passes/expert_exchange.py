"""Experts spread over the workers: tokens go to them, and their outputs come back."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from workers.compress.inputs import Rounding
from workers.compress.ranges import Needs
from workers.errors import RunError
from workers.model.expert_bank import ExpertBank
from workers.model.expert_batch import ExpertBatch
from workers.model.experts import Routing, routing_of
from workers.passes.expert_inputs import (
    SAMPLE_TOKENS,
    ExpertInputs,
    Partners,
    Tokens,
    without_padding,
)
from workers.passes.preview import merged
from workers.passes.stages import Stage, first_tensor
from workers.passes.streams import Stream, Streams, Work
from workers.worker import Worker


def share_of(count: int, rank: int, size: int) -> range:
    return range(count * rank // size, count * (rank + 1) // size)


class ExpertExchange:
    """In each round a worker sends one micro-batch's tokens, which bounds what is in flight.

    Every worker takes part in every round, with or without samples or experts of its own.
    """

    def __init__(
        self,
        worker: Worker,
        bank: ExpertBank,
        stage: Stage,
        streams: Streams,
        rounds: int,
        needs: Needs | None = None,
    ) -> None:
        self._worker, self._bank, self._stage, self._streams = worker, bank, stage, streams
        self._numbers = [*streams.numbers, *[None] * (rounds - len(streams.numbers))]
        self._ranks = list(range(worker.size))
        self.inputs = ExpertInputs(worker, bank, needs)
        # For each round: what arrived, and how to put the answers back in place.
        self._received: list[list[tuple[int, Stream, tuple[str, int]]]] = []
        self._sent: list[dict[Stream, tuple[torch.Size, list[Tensor]]]] = []

    def send_tokens(self, calibrating: bool) -> None:
        worker = self._worker
        for round_, number in enumerate(self._numbers):
            outgoing: dict[int, dict[Stream, Tokens]] = {rank: {} for rank in self._ranks}
            self._sent.append({})
            if number is not None:
                with self._streams.opened(number) as work:
                    self._split(work, outgoing, calibrating)
            with worker.timeline.phase("send"):
                arrived = worker.channel.exchange(outgoing, self._ranks)
            self._received.append([])
            for sender, frozen in arrived.items():
                for stream, tokens in frozen.thaw().items():
                    key = (f"{self._bank.spec.name} from {sender}, {stream}", round_)
                    worker.spill.put(key, tokens)
                    self._received[-1].append((sender, stream, key))
                    if stream == "compressed":
                        self.inputs.keys.append(key)
        if calibrating:
            self._pool()

    def run(
        self,
        rounded: Callable[[ExpertBatch], tuple[Tensor, Tensor]],
        roundings: Mapping[tuple[str, int], Rounding] | None = None,
    ) -> None:
        """Run this worker's experts on what arrived.

        `rounded` gives a batch's compressed form, and has by then put its inputs' in `roundings`.
        """
        spill = self._worker.spill
        arrivals = [(stream, key) for round_ in self._received for _, stream, key in round_]
        for at, batch in enumerate(self._bank.batches()):
            weights = {"original": (batch.up, batch.down), "compressed": rounded(batch)}
            for stream, key in arrivals:
                tokens = spill.get(key)
                total = spill.take((key, "out")) if at else torch.zeros_like(tokens.x)
                self._bank.math.add_outputs(
                    total,
                    tokens.x,
                    tokens.routing,
                    batch.experts,
                    *weights[stream],
                    roundings=roundings if stream == "compressed" else None,
                )
                spill.put((key, "out"), total)
        for _, key in arrivals:
            spill.discard(key)

    def return_outputs(self) -> None:
        worker = self._worker
        for number, received, sent in zip(self._numbers, self._received, self._sent, strict=True):
            outgoing: dict[int, dict[Stream, Tensor]] = {rank: {} for rank in self._ranks}
            for sender, stream, key in received:
                outgoing[sender][stream] = worker.spill.take((key, "out"))
            with worker.timeline.phase("wait"):
                arrived = worker.channel.exchange(outgoing, self._ranks)
            if number is None:
                continue
            answers = [frozen.thaw(worker.device) for frozen in arrived.values()]
            with self._streams.opened(number) as work:
                for stream, (shape, rows_by_rank) in sent.items():
                    total = torch.zeros(shape, dtype=self._bank.dtype, device=worker.device)
                    for rows, answer in zip(rows_by_rank, answers, strict=True):
                        if stream in answer:
                            total.view(-1, shape[-1]).index_add_(
                                0, rows, answer[stream].to(total.dtype)
                            )
                    work.learn(stream, self._stage, total)

    def _split(
        self, work: Work, outgoing: dict[int, dict[Stream, Tokens]], calibrating: bool
    ) -> None:
        spec, calls = self._bank.spec, self._streams.arguments(work, self._stage)
        if len(calls) < len(work.carries):
            raise RunError(f"{spec.name} is not called on every input; use --schedule pipeline")
        routed = {stream: routing_of(spec, *call) for stream, call in calls.items()}
        for stream, (x, everything) in routed.items():
            routing = without_padding(everything, work.mask)
            partners = None
            if stream == "compressed" and calibrating:
                with self._worker.timeline.phase("statistics"):
                    self.inputs.pool(x[routing.rows.unique()])
                if "original" in routed:
                    partners = self._partners(work, x, routed["original"][0], routing)
            rows_by_rank = []
            for rank in self._ranks:
                rows, local = _for_experts(routing, share_of(spec.count, rank, len(self._ranks)))
                rows_by_rank.append(rows)
                if len(rows):
                    outgoing[rank][stream] = Tokens(
                        x[rows], local, partners and partners.select(rows)
                    )
            self._sent[-1][stream] = (
                first_tensor(calls[stream].args or calls[stream].kwargs).shape,
                rows_by_rank,
            )

    def _partners(self, work: Work, x: Tensor, original_x: Tensor, routing: Routing) -> Partners:
        if not self._bank.spec.routed:  # a row that the original routed elsewhere is all zeros
            return Partners(torch.where(original_x.any(1, True), original_x, x))
        importance, factor = work.importance(self._stage), self._stage.factor
        if importance is None or work.drift is None or not factor or self._bank.math.is_normed:
            return Partners(original_x)
        # A token's experts make up its drift together, each by the square of its weight.
        mass = importance.new_zeros(len(x)).index_add_(
            0, routing.rows, routing.weights.float() ** 2
        )
        drift = work.drift.view(x.shape) / (factor * mass.clamp(min=1e-12)[:, None])
        return Partners(original_x, importance.view(-1), drift)

    def _pool(self) -> None:
        """Give every worker the statistics of the whole block, which thin experts borrow."""
        worker, inputs = self._worker, self.inputs
        step = max(1, len(inputs.sample) * worker.size // (2 * SAMPLE_TOKENS))
        with worker.timeline.phase("send"):
            parts = worker.channel.share(
                (inputs.pooled.tokens, inputs.sample[::step]), self._ranks, worker.device
            )
            worker.channel.reduce(inputs.pooled.packed, self._ranks)
        if inputs.ranges is not None:
            inputs.ranges = merged(worker, {"": inputs.ranges})[""]
        inputs.pooled.tokens = sum(tokens for tokens, _ in parts)
        inputs.sample = torch.cat([sample.to(self._bank.dtype) for _, sample in parts])


def _for_experts(routing: Routing, experts: range) -> tuple[Tensor, Routing]:
    """The rows that these experts need, and their routing in terms of just those rows."""
    chosen = routing.select((routing.experts >= experts.start) & (routing.experts < experts.stop))
    rows, local = chosen.rows.unique(return_inverse=True)
    return rows, replace(chosen, rows=local)
