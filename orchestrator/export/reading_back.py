"""Having the workers that reach the output folder read its shards back."""

from pathlib import Path

from orchestrator.cluster.pool import WorkerPool
from workers.storage.durable import checksum


def checksums_by_workers(pool: WorkerPool, reaches: list[bool], paths: list[Path]) -> list[str]:
    """The driver reads them itself only if no worker can."""
    ranks = [rank for rank, direct in enumerate(reaches) if direct]
    if not ranks:
        return list(map(checksum, paths))
    calls = ((ranks[at % len(ranks)], "checksum", path) for at, path in enumerate(paths))
    return pool.gather([pool.submit(*call) for call in calls])
