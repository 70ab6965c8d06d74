"""Checking, beside a run, that its source and its earlier shards are what the journal says."""

import time
from collections.abc import Callable
from pathlib import Path

from orchestrator.cluster.pool import WorkerPool
from orchestrator.run.preparation import PreparedJob
from workers.errors import RunError, SourceChanged, some
from workers.storage.durable import stamp_of
from workers.worker import Worker

_POLL_S = 0.1


class ShardsDamaged(RunError):
    """Blocks have been taken out of the journal, to be done again."""


class OtherSource(RunError):
    """The source is not the one that the committed blocks were made from."""


class Checks:
    """Workers take the checksums on threads of their own, and the driver compares them."""

    def __init__(self, prepared: PreparedJob, pool: WorkerPool) -> None:
        self._prepared = prepared
        self._pool = pool
        self._journal = prepared.journal
        self._source = prepared.fingerprint.source
        self._folder = prepared.destination.partial

    def start(self) -> None:
        """Once for each set of workers."""
        self.poll()
        awaited = {path: self._source.stamps[path] for path in self._awaited()}
        # A damaged shard is the cheaper to find, and spoils the blocks that are replayed from it.
        shards = {self._folder / file: each.stamp for file, each in self._journal.unread.items()}
        source = awaited | self._source.unread
        if shards or source:
            readers = self._readers()
            in_order = {path: source[path] for path in readers if path in source}
            self._pool.start_hashing(shards | in_order | source, readers)

    def poll(self) -> None:
        """Raise if what is known by now is wrong. It reads no weights, so it suits every commit."""
        if touched := self._source.touched():
            raise SourceChanged(f"{some(map(str, touched))} changed during the run")
        self._collect()
        self._compare_shards(reads_rest=False)
        if not self._is_pending():
            self._journal.confirm()

    def finish(self) -> None:
        """Wait until all that the journal has a checksum for has been compared."""
        if self._is_pending():
            self._prepared.progress.say("waiting for the checks of the source and the shards")
        self._wait(self._is_pending)

    def linger(self, seconds: float) -> None:
        """Wait a while for the source's checksums, by which a later run knows a copy of it."""
        deadline = time.monotonic() + seconds
        self._wait(lambda: bool(self._source.unread) and time.monotonic() < deadline)

    def accept_touched(self, error: SourceChanged) -> None:
        """Go on from touched files as a resumed run would, unless they are known to differ.

        A `chmod`, or a copy of the same bytes, is no change. No block is of the new version yet.
        """
        if self._source.repo is not None:  # there are no checksums to tell by
            raise error
        self._collect()
        self._source.pin()
        self._source.was_touched = True
        self._compare_source()
        if self._journal.drop_unconfirmed():
            self._prepared.destination.drop_activations()
        if self._is_pending():
            self._journal.await_checks(self._source.version)

    def blame_shards(self) -> None:
        """After a failure that a damaged shard may have caused: raise `ShardsDamaged` if one is."""
        self._compare_shards(reads_rest=True)

    def _readers(self) -> dict[Path, list[int]]:
        """The ranks that first load from each of the source's files, in the order of the blocks."""
        plan = self._prepared.plan
        by_block = self._prepared.schedule.readers(len(plan.blocks), self._pool.nodes)
        readers: dict[Path, list[int]] = {}
        for block, ranks in zip(plan.blocks, by_block, strict=True):
            for key in (*block.copied, *block.replaced):
                if stored := plan.model_info.checkpoint.stored.get(key):
                    readers.setdefault(stored.file, ranks)
        return readers

    def _wait(self, is_pending: Callable[[], bool]) -> None:
        self.poll()
        while is_pending():
            time.sleep(_POLL_S)
            self._pool.call_all(Worker.ping)
            self.poll()

    def _is_pending(self) -> bool:
        return bool(self._awaited() or self._journal.unread)

    def _collect(self) -> None:
        """Compare the source's checksums that have arrived, and keep the new ones."""
        taken = self._pool.checksums.taken
        for path, stamp in self._source.unread.items():
            if sha256 := taken.get((path, stamp)):
                self._source.checksums[path] = sha256
            elif (path, stamp) in taken and stamp_of(path) == stamp:
                self._source.read([path])  # a worker could not, so find out why
        self._compare_source()
        if not self._awaited():
            self._journal.note_changes(**self._source.record())

    def _awaited(self) -> list[Path]:
        return self._source.awaited(self._journal.source)

    def _compare_source(self) -> None:
        if difference := self._source.difference(self._journal.source, self._journal.quick):
            self._journal.await_checks(self._source.version, differs=difference)
            raise OtherSource(
                f"the run began with a different {difference}. Put the files back as they were, "
                "and the same command resumes; or pass --overwrite to begin again"
            )

    def _compare_shards(self, reads_rest: bool) -> None:
        taken = self._pool.checksums.taken
        store = self._prepared.destination.store
        damaged = set()
        for file, shard in list(self._journal.unread.items()):
            path = self._folder / file
            if (path, shard.stamp) in taken or reads_rest:
                found = taken.get((path, shard.stamp)) or (
                    store.stat(path) and store.checksum(path)
                )
                del self._journal.unread[file]
                if found != shard.sha256:
                    damaged.add(shard.block)
        if damaged:
            self._prepared.destination.drop_activations()
            self._journal.drop_unconfirmed(damaged)
            raise ShardsDamaged(f"the shards of blocks {sorted(damaged)} are damaged")
