"""What earlier releases left of an unfinished run, converted to today's formats."""

from dataclasses import replace
from itertools import cycle
from typing import Any

from orchestrator.cluster.pool import WorkerPool
from orchestrator.run.preparation import PreparedJob, require_sound_shards
from workers.compress.grid import Grid
from workers.formats.headers import read_header
from workers.passes.upgrade import UpgradePass


def upgraded_index(stored: Any) -> Any:
    """Return the index of a `SavedState`, given the JSON that this or an earlier release wrote."""
    match stored:
        case {"layout": layout, "blocks": blocks}:
            return {"job": "", "layout": layout, "snapshots": blocks}
        case {"job": job, "blocks": blocks, "gradients": None}:
            return {"job": job, "layout": "", "guidance": blocks}
        case {"job": job, "blocks": blocks, "gradients": {"block": int(block), **gradients}}:
            snapshots = {block: gradients.get("files")}
            layout = gradients.get("layout")
            return {"job": job, "layout": layout, "guidance": blocks, "snapshots": snapshots}
    return stored


def upgrade_blocks(prepared: PreparedJob, pool: WorkerPool, resumed: set[int]) -> None:
    """Rewrite the `resumed` blocks that are stored in a form that vLLM cannot load.

    Each is committed again under new names, so its old shards serve until then.
    """
    folder = prepared.destination.partial
    journal = prepared.journal
    if prepared.destination.bucket is not None:  # no version wrote such blocks to one
        return
    forms = {index: _outdated(prepared, index) for index in sorted(resumed)}
    if not (outdated := [index for index, kinds in forms.items() if any(kinds)]):
        return
    require_sound_shards(prepared, pool, outdated)  # the new checksums would hide any damage
    role = pool.assign(UpgradePass)(folder)
    tickets = {}
    for rank, index in zip(cycle(range(pool.size)), outdated):
        shards = journal.blocks[index].shards
        stem = f"model-{index + 1:05d}-upgraded"
        tickets[role.submit(rank, UpgradePass.rewrite, shards, stem, *forms[index])] = index
    for index, shards in role.as_completed(tickets):
        for shard in shards:
            prepared.destination.adopt(shard.file)
        earlier = journal.blocks[index]
        journal.commit(replace(earlier, shards=shards))
        prepared.destination.discard(shard.file for shard in earlier.shards)
    prepared.progress.notice(
        f"{len(outdated)} earlier blocks keep their values, now stored in the form that vLLM loads"
    )


def _outdated(prepared: PreparedJob, index: int) -> tuple[dict[str, Grid], list[str]]:
    """The block's matrices that should be packed and are not, and those to interleave."""
    folder = prepared.destination.partial
    shards = prepared.journal.blocks[index].shards
    names = {name for shard in shards for name in read_header(folder / shard.file)}
    unpacked: dict[str, Grid] = {}
    apart: list[str] = []
    for target in (each for each in prepared.plan.targets if each.block == index):
        grid = target.solver.grid
        if prepared.plan.storage == "packed" and grid and grid.format == "pack-quantized":
            unpacked |= {stem: grid for stem in target.matrices if f"{stem}.weight" in names}
        if target.is_interleaved:
            apart += [stem for stem in target.matrices if f"{stem}.weight_packed" in names]
    return unpacked, apart
