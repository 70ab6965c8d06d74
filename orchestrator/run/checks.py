"""Checking that the source and the committed shards are what the journal says.

Nothing is committed while it is in doubt. A source file is trusted while its size, mtime and ctime
are unchanged, and is hashed before the run goes on if they are not. A shard is hashed before it is
replayed or rewritten, and by the `verify` at the end of the run.
"""

from collections.abc import Iterable

from orchestrator.cluster.pool import WorkerPool
from orchestrator.run.preparation import PreparedJob
from workers.errors import RunError, SourceChanged, some


class ShardsDamaged(RunError):
    """Blocks have been taken out of the journal, to be done again."""


def require_untouched_source(prepared: PreparedJob) -> None:
    """Raise `SourceChanged` if a file was touched. It reads no weights, so it suits every commit.

    The journal also gets the checksums that have been taken since the last call.
    """
    source = prepared.fingerprint.source
    prepared.journal.note(**source.record())
    if touched := source.touched():
        raise SourceChanged(f"{some(map(str, touched))} changed during the run")


def accept_touched_source(prepared: PreparedJob, pool: WorkerPool) -> None:
    """Hash the source's touched files, and raise `RunError` unless their bytes are the same."""
    source = prepared.fingerprint.source
    if source.repo is not None:  # a remote model has no checksums
        return
    source.pin()
    if difference := source.difference(prepared.journal.source, None, pool.checksums):
        raise RunError(
            f"the run began with a different {difference}. Put the files back as they were, "
            "and the same command resumes; or pass --overwrite to begin again"
        )


def require_sound_shards(prepared: PreparedJob, pool: WorkerPool, blocks: Iterable[int]) -> None:
    """Hash the shards of these committed `blocks`, and raise `ShardsDamaged` if any differs."""
    journal = prepared.journal
    folder = prepared.destination.partial
    shards = {folder / s.file: (at, s.sha256) for at in blocks for s in journal.blocks[at].shards}
    present = [path for path in shards if prepared.destination.store.stat(path)]
    found = dict(zip(present, pool.checksums(present), strict=True))
    if damaged := {at for path, (at, sha256) in shards.items() if found.get(path) != sha256}:
        journal.drop(damaged)
        raise ShardsDamaged(f"damaged shards: blocks {sorted(damaged)} are done again")
