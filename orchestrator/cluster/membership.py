"""Watching a Ray cluster beside a run: the nodes that come and go, and whether its head answers."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import ray

from orchestrator.base.repeating import every
from orchestrator.cluster.nodes import list_nodes
from orchestrator.cluster.placement import Node
from orchestrator.cluster.ray_compat import draining_nodes, has_left_in_order
from workers.errors import ClusterLost

SILENT_POLLS = 30  # Ray itself ends the process after a minute, if it ends at all
_UNWINDING_POLLS = 10
_POLL_S = 1
_LOST = (
    "Ray's head (its GCS) no longer answers, so the run stops. Finished blocks are kept: on a new "
    "cluster, the same command resumes"
)


class Membership:
    """Silence is counted in polls and not in time, so a driver that was paused blames no one."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.leaving: dict[str, float | None] = {}  # by node, the time of its end if that is known
        self._silent_polls = 0
        self._is_polling = False

    @property
    def is_lost(self) -> bool:
        return self._silent_polls >= SILENT_POLLS

    def require_head(self) -> None:
        if self.is_lost:
            raise ClusterLost(_LOST)

    def refresh(self) -> None:
        """Without a GCS this never returns."""
        gone = [node["NodeID"] for node in ray.nodes() if has_left_in_order(node)]
        self.leaving = dict.fromkeys(gone, 0.0) | draining_nodes()
        self.nodes = list_nodes()
        self._silent_polls = 0

    @contextmanager
    def polling(self) -> Iterator[None]:
        """For as long as this process is in the cluster."""
        self._is_polling = True
        try:
            with every(_POLL_S, self._poll, patience=2 * _POLL_S):
                yield
        finally:
            self._is_polling = False

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Around that: a call that hangs for want of a GCS can end only with the process."""
        with every(_POLL_S, self._count_silence):
            yield

    def _poll(self) -> None:
        with suppress(Exception):  # any error of Ray's is silence too
            self.refresh()

    def _count_silence(self) -> None:
        if self._is_polling or self.is_lost:
            self._silent_polls += 1
        if self._silent_polls > SILENT_POLLS + _UNWINDING_POLLS:
            print(f"error: {_LOST}", file=sys.stderr, flush=True)
            os._exit(1)
