"""Grouping samples into micro-batches."""

import torch
from torch.nn.utils.rnn import pad_sequence

from orchestrator.data.samples import Inputs, Samples
from workers.model.tokens import MARKS, PLACES

_SHORTEST_SHARE = 0.75  # of a micro-batch's longest row; a shorter row would waste too much


def default_batch_tokens(device: str, hidden: int | None = None) -> int:
    """Return the default micro-batch size in tokens.

    On a CPU, a model with a narrow `hidden` state needs more tokens to repay each call's overhead.
    """
    if device != "cpu":
        return 8192
    return next((tokens for tokens in (4096, 2048) if hidden and tokens * hidden <= 1 << 22), 1024)


def micro_batches(samples: Samples, tokens: int, pad: bool, placed: bool = False) -> list[Inputs]:
    """Group rows of similar length into micro-batches, padded on the right.

    Args:
        samples: The tokenized rows.
        tokens: The most tokens in a micro-batch, padding included.
        pad: Whether the model allows padding. If not, only rows of equal length are grouped.
        placed: Whether to give each token an index that does not depend on the grouping.
    """
    every = _with_places(samples.with_masks()) if placed else samples.with_masks()
    alone = [row for row in every if row.keys() - {"input_ids", *MARKS}]
    rows = [row for row in every if not row.keys() - {"input_ids", *MARKS}]
    groups: list[list[Inputs]] = []
    for row in sorted(rows, key=_length, reverse=True):
        longest = _length(groups[-1][0]) if groups else 0
        alike = _length(row) >= longest * (_SHORTEST_SHARE if pad else 1)
        if groups and alike and (len(groups[-1]) + 1) * longest <= tokens:
            groups[-1].append(row)
        else:
            groups.append([row])
    return alone + [_padded(group) for group in groups]


def held_out(count: int) -> range:
    """Choose an eighth of `count` micro-batches, of medium length, to validate tuning on."""
    return range(count // 2, count // 2 + max(1, count // 8))


def _with_places(rows: list[Inputs]) -> list[Inputs]:
    lengths = list(map(_length, rows))
    places = torch.arange(sum(lengths), dtype=torch.int32).split(lengths)
    return [row | {PLACES: own[None].clone()} for row, own in zip(rows, places, strict=True)]


def _length(row: Inputs) -> int:
    return row["input_ids"].shape[1]


def _padded(group: list[Inputs]) -> Inputs:
    ids = [row["input_ids"][0] for row in group]
    batch = {
        # Padding repeats a real token, as the pad token may be missing or mean something.
        "input_ids": pad_sequence(ids, batch_first=True, padding_value=int(ids[0][-1])),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
    }
    for mark in sorted(MARKS & group[0].keys()):
        batch[mark] = pad_sequence([row[mark][0] for row in group], batch_first=True)
    return batch
