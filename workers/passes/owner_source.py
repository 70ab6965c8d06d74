"""A source through which only a block's owner reads it, and sends it to the other workers."""

from torch import Tensor

from workers.offload.weights_map import Source
from workers.transport import Channel


class OwnerSource:
    """It fills on the prefetch thread, so a block travels while the one before is being solved."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._owners: dict[frozenset[str], int] = {}

    def over(self, local: Source) -> "OwnerSource":
        self._local = local
        return self

    def expect(self, keys: list[str], owner: int) -> None:
        """Every worker will load just these weights next. Any other load is read locally."""
        self._owners[frozenset(keys)] = owner

    def fill(self, tensors: dict[str, Tensor]) -> None:
        owner = self._owners.pop(frozenset(tensors), None)
        if owner in (None, self._channel.rank):
            self._local.fill(tensors)
        if owner is not None:
            for name in sorted(tensors):
                self._channel.broadcast(tensors[name], owner)
