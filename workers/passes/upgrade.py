"""Storing the codes of an earlier version's block in today's form, without solving it again."""

from collections.abc import Collection, Mapping
from pathlib import Path

import torch

from workers.comm.group import Group
from workers.compress.grid import Grid
from workers.compress.packing import WEIGHT_PARTS
from workers.context import WorkerContext
from workers.storage.headers import read_header
from workers.storage.interleaved import interleaved_key
from workers.storage.shards import Shard


class UpgradePass:
    def __init__(self, context: WorkerContext, _: Group, folder: Path) -> None:
        self._uploader = context.uploader
        self._folder = folder

    def rewrite(
        self, shards: list[Shard], stem: str, unpacked: Mapping[str, Grid], apart: Collection[str]
    ) -> list[Shard]:
        """Pack the `unpacked` matrices, and interleave those `apart`. Both are given by stem."""
        headers = (read_header(self._folder / each.file, self._uploader.store) for each in shards)
        stored = {name: tensor for header in headers for name, tensor in header.items()}
        writer = self._uploader.writer(stem)
        for matrix, grid in unpacked.items():
            keys = {part: f"{matrix}.{part}" for part in WEIGHT_PARTS}
            parts = {part: stored.pop(key).read() for part, key in keys.items() if key in stored}
            for part, tensor in grid.pack(grid.unpack(parts)).items():
                writer.add(keys[part], tensor)
        joined: dict[str, list[str]] = {}  # the gate's name sorts before the up's
        for matrix in sorted(apart):
            del stored[f"{matrix}.weight_shape"]
            for part in (*WEIGHT_PARTS, "bias"):
                if key := interleaved_key(matrix, part):
                    joined.setdefault(key, []).append(f"{matrix}.{part}")
        for key, names in joined.items():
            writer.add(key, torch.stack([stored.pop(n).read() for n in names], 1).flatten(0, 1))
        for name, rest in stored.items():
            writer.add(name, rest.read())
        return writer.finish()
