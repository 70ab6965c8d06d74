"""Joining the small results of a group's members, so that a block has no shard for each worker."""

from workers.comm.group import Group
from workers.storage.shards import SHARD_BYTES, ShardWriter


def writers_of(nbytes: list[int], first: int) -> list[int]:
    """Who saves each member's results: from `first` on, neighbours join while they fit a shard.

    Large results stay where they are, so that all members write and hash at once.
    """
    writers = list(range(len(nbytes)))
    writer = first
    room = 0
    for rank in writers[first:] + writers[:first]:
        if rank == first or nbytes[rank] > room:
            writer = rank
            room = SHARD_BYTES
        writers[rank] = writer
        room -= nbytes[rank]
    return writers


def pool_small_shards(group: Group, shards: ShardWriter, first: int) -> None:
    """The tensors are on the host by now, and travel from there."""
    channel = group.side_channel()
    writers = writers_of(group.all_gather(shards.nbytes), first)
    if (writer := writers[group.rank]) != group.rank:
        channel.send(shards.take_waiting(), writer)
    for rank in group.ranks:
        if writers[rank] == group.rank != rank:
            for name, tensor in channel.receive(rank).deserialize().items():
                shards.add(name, tensor)
