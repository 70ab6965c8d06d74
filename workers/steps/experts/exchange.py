"""Expert parallelism: an all-to-all sends tokens to their experts, and another returns outputs."""

from collections.abc import Iterator, Mapping
from functools import cached_property

import torch
from torch import Tensor

from workers.comm.group import Group
from workers.compress.inputs import Rounding
from workers.context import WorkerContext
from workers.model.expert_bank import ExpertBank
from workers.model.expert_batch import ExpertBatch
from workers.runtime.table import Span
from workers.steps.experts.tokens import RoutedTokens, TokenChunk, Tokens, Variant

Roundings = Mapping[tuple[str, int], Rounding]  # of the input of each matrix and expert


class ExpertExchange:
    """Sends tokens to the workers that own their experts, and the outputs back.

    In each round a worker sends one micro-batch's tokens, which bounds what is in flight.

    Every worker takes part in every round, with or without samples or experts of its own.
    """

    def __init__(
        self, context: WorkerContext, group: Group, bank: ExpertBank, has_outputs: bool = True
    ) -> None:
        self.tokens = RoutedTokens(context, bank)
        self._group = group
        self._bank = bank
        self._device = context.device
        # What identity experts give never travels: it waits in the tiers for the others' outputs.
        self._passed = context.activations if has_outputs and bank.spec.identities else None
        # For each round, by rank: where its tokens were stored, and which rows were sent to it.
        self._received: list[list[Span | None]] = []
        self._sent: list[tuple[int, list[Tensor]]] = []

    def send(self, tokens: Tokens | None) -> None:
        """One round: an all-to-all of this rank's tokens, if it has any."""
        group = self._group
        outgoing: list[Tokens | None] = [None] * group.size
        rows_by_rank = []
        count = 0
        if tokens is not None:
            count = tokens.count
            if self._passed is not None:
                for variant, routing in tokens.routings.items():
                    passed = routing.passed_on(tokens.columns[variant])
                    self._passed.put(self._key(variant, len(self._sent)), passed)
            for rank, (rows, part) in enumerate(tokens.by_owner(self._bounds)):
                rows_by_rank.append(rows)
                outgoing[rank] = part if len(rows) else None
        self._sent.append((count, rows_by_rank))
        arrived = group.all_to_all(outgoing)
        self._received.append([None if each is None else self.tokens.add(each) for each in arrived])

    def run(
        self,
        variant: Variant,
        batch: ExpertBatch,
        up: Tensor,
        down: Tensor,
        roundings: Roundings | None = None,
    ) -> None:
        """Add what a batch of experts, with these matrices, gives for one variant's tokens."""
        math = self._bank.math
        up_leaf, down_leaf = self._bank.spec.leaves
        for at, expert in enumerate(batch.experts):
            for chunk in self.tokens.all_chunks(variant, expert):
                if roundings and not roundings[up_leaf, expert].inputs.is_noise:
                    x = roundings[up_leaf, expert](self.tokens.read(variant, chunk))
                    inner = roundings[down_leaf, expert](math.inner(expert, x, up[at]))
                else:
                    inner = self.inner(variant, expert, chunk, up[at])
                output = math.outer(expert, inner, down[at])
                if math.on_output is not None:
                    math.on_output(expert, output, chunk.weights)
                self.tokens.add_outputs(variant, chunk, output)

    def inner(
        self, variant: Variant, expert: int, chunk: TokenChunk, up: Tensor, again: bool = False
    ) -> Tensor:
        """The input of an expert's down projection. With `again`, it is kept for the next call."""

        def compute() -> Tensor:
            return self._bank.math.inner(expert, self.tokens.read(variant, chunk), up)

        return self.tokens.cached("inner", chunk, compute, again)

    def outputs(self, variants: list[Variant]) -> Iterator[dict[Variant, Tensor]]:
        """The reverse all-to-all of each round: the outputs for the rows that were sent in it."""
        self.tokens.discard_inputs()
        for at, (count, rows_by_rank) in enumerate(self._sent):
            received = self._received[at]
            outgoing = [{} if span is None else self.tokens.take_outputs(span) for span in received]
            answers = self._group.all_to_all(outgoing)
            shape = (count, self._bank.spec.hidden)
            totals = {
                variant: torch.zeros(shape, dtype=self._bank.dtype, device=self._device)
                for variant in variants
            }
            if self._passed is not None and count:
                for variant in variants:
                    totals[variant] += self._passed.take(self._key(variant, at))
            for rows, answer in zip(rows_by_rank, answers, strict=False):
                for variant, values in answer.items():
                    totals[variant].index_add_(0, rows, values)  # one rank's rows are distinct
            yield totals

    @cached_property
    def _bounds(self) -> Tensor:
        """Each rank's first expert, and then the number of experts."""
        count = self._bank.spec.count
        firsts = [self._group.share_of(count, rank).start for rank in self._group.ranks]
        return torch.tensor([*firsts, count], device=self._device)

    def _key(self, variant: Variant, at: int) -> tuple[str, str, Variant, int]:
        return "passed on", self._bank.spec.name, variant, at
