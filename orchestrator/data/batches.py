"""Grouping samples into micro-batches."""

import torch
from torch.nn.utils.rnn import pad_sequence

from orchestrator.data.samples import Inputs, Samples

_SHORTEST_SHARE = 0.75  # of a micro-batch's longest row; a shorter row would waste too much


def default_batch_tokens(device: str) -> int:
    return 1024 if device == "cpu" else 8192


def micro_batches(samples: Samples, tokens: int, pad: bool) -> list[Inputs]:
    """Rows of like length go together, padded on the right. Without `pad`, only equal ones do."""
    alone = [inputs for inputs in samples.inputs if set(inputs) != {"input_ids"}]
    rows = [inputs["input_ids"][0] for inputs in samples.inputs if set(inputs) == {"input_ids"}]
    groups: list[list[torch.Tensor]] = []
    for row in sorted(rows, key=len, reverse=True):
        longest = len(groups[-1][0]) if groups else 0
        alike = len(row) >= longest * (_SHORTEST_SHARE if pad else 1)
        if groups and alike and (len(groups[-1]) + 1) * longest <= tokens:
            groups[-1].append(row)
        else:
            groups.append([row])
    return alone + [
        {
            # Padding repeats a real token, as the pad token may be missing or mean something.
            "input_ids": pad_sequence(group, batch_first=True, padding_value=int(group[0][-1])),
            "attention_mask": pad_sequence(
                [torch.ones_like(row) for row in group], batch_first=True
            ),
        }
        for group in groups
    ]
