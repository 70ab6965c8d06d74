"""Dealing tokens to the owners of experts, and cutting them into each expert's chunks."""

from itertools import pairwise, product
from types import SimpleNamespace

import pytest
import torch

from workers.model.experts import ExpertsSpec, routing_of
from workers.runtime.activations import ActivationStore, Tiers
from workers.runtime.copies import IdleMeter
from workers.steps.experts.tokens import RoutedTokens, Tokens

SPEC = ExpertsSpec("experts", 7, 4, 4, "gate_up_proj", False, False, True)
VARIANTS = ("compressed", "original")


def some_tokens(count, has_mask=True):
    """Some picks are repeated, and some are of no expert."""
    columns, routings = {}, {}
    for variant in VARIANTS:
        args = (torch.randn(count, 4), torch.randint(9, (count, 2)), torch.rand(count, 2))
        columns[variant], routings[variant] = routing_of(SPEC, args, {})
    counted = torch.rand(count) < 0.7 if has_mask else None
    return Tokens(columns, routings, torch.rand(count), counted)


def pairs_of(tokens, variant, expert, counted):
    """The input, weight and importance of each of an expert's tokens, side by side."""
    routing = tokens.routings[variant]
    counts = torch.ones(tokens.count).bool() if tokens.counted is None else tokens.counted
    own = (routing.experts == expert) & (counts[routing.rows] == counted)
    rows = routing.rows[own]
    parts = tokens.columns[variant][rows], routing.weights[own], tokens.importance[rows]
    return torch.column_stack(parts)


@pytest.mark.parametrize("bounds", [[0, 7], [0, 2, 4, 7], [0, 0, 3, 3, 7]])
@pytest.mark.parametrize("count", [1, 40])
def test_each_owner_gets_its_experts_pairs_and_only_their_rows(bounds, count):
    tokens = some_tokens(count)
    parts = tokens.by_owner(torch.tensor(bounds))
    for (rows, part), owned in zip(parts, pairwise(bounds), strict=True):
        needed = {
            int(row)
            for routing in tokens.routings.values()
            for row, expert in zip(routing.rows, routing.experts, strict=True)
            if int(expert) in range(*owned)
        }
        assert rows.tolist() == sorted(needed) and part.count == len(rows)
        for kind in product(VARIANTS, range(SPEC.count), (True, False)):
            wanted = pairs_of(tokens, *kind)
            assert pairs_of(part, *kind).equal(wanted if kind[1] in range(*owned) else wanted[:0])


def test_an_experts_chunks_have_its_tokens_in_the_order_of_arrival(tmp_path, monkeypatch):
    monkeypatch.setattr("workers.steps.experts.tokens.TOKENS_AT_ONCE", 8)
    store = ActivationStore(Tiers(tmp_path, None, IdleMeter(None)), 1 << 20)
    budget = SimpleNamespace(page=30 * 4 * 4)
    context = SimpleNamespace(device=torch.device("cpu"), activations=store, budget=budget)
    routed = RoutedTokens(context, SimpleNamespace(owned=range(2, 7)))
    arrivals = [some_tokens(count, has_mask=count != 25) for count in (20, 25, 3, 40, 9, 12)]
    assert len({routed.add(each).page for each in arrivals}) == 3
    routed.sort()
    for variant, expert, counted in product(VARIANTS, range(2, 7), (True, False)):
        chunks = routed.chunks(variant, expert, counted)
        found = [torch.cat([routed.read(variant, c), c.weights, c.importance], 1) for c in chunks]
        wanted = torch.cat([pairs_of(each, variant, expert, counted) for each in arrivals])
        torch.testing.assert_close(found, list(wanted.split(8)) if len(wanted) else [])
