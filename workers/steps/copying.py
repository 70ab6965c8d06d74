"""Copying the tensors that no block's steps have written."""

import torch

from workers.context import WorkerContext
from workers.storage.shards import Shard
from workers.storage.source_reader import Listing


def copy_tensors(
    context: WorkerContext, source: Listing, dtypes: dict[str, torch.dtype], stem: str
) -> list[Shard]:
    checkpoint = context.source_reader(source).checkpoint()
    writer = context.uploader.writer(stem)
    for key, dtype in dtypes.items():
        writer.add(key, checkpoint.read(key).to(dtype))
    return writer.finish()
