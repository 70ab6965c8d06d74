"""Looking through a checkpoint's tensors for NaN and infinity."""

from workers.comm.group import Group
from workers.context import WorkerContext
from workers.runtime.finite import is_finite_or_exempt
from workers.storage.source_reader import Listing


class FinitePass:
    def __init__(self, context: WorkerContext, _: Group, listing: Listing) -> None:
        self._timeline = context.timeline
        self._checkpoint = context.source_reader(listing).checkpoint()

    def non_finite_keys(self, keys: list[str]) -> list[str]:
        with self._timeline.phase("load"):
            return [key for key in keys if not is_finite_or_exempt(key, self._checkpoint.read(key))]
