"""Which node each worker goes to. This is arithmetic only, and knows no Ray."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Node:
    id: str
    host: str
    cpus: int  # free, as are the GPUs
    gpus: int
    all_cpus: int
    all_gpus: int
    memory: int = 0
    accelerator: str | None = None
    is_drivers: bool = False

    @property
    def name(self) -> str:
        return f"{self.host} ({self.id[:8]})"

    def emptied(self) -> "Node":
        """Return the node as it would be with nothing running on it."""
        return replace(self, cpus=self.all_cpus, gpus=self.all_gpus)


@dataclass(frozen=True, kw_only=True)
class ResourceRequest:
    workers: int | None  # None: one for each free GPU, else one
    threads: int | None  # None: as many as every worker can have
    gpus: bool


@dataclass(frozen=True)
class Placement:
    nodes: list[Node]  # by rank; a node's ranks are consecutive
    threads: int
    gpus: bool = False


def place_workers(nodes: list[Node], request: ResourceRequest) -> Placement | None:
    """Fill node after node with workers, or return None if they do not fit.

    All get the same number of threads, as results depend on it.
    """
    count = count_of(nodes, request)
    most = max((node.cpus for node in nodes), default=0)
    for threads in [request.threads] if request.threads else range(max(most, 1), 0, -1):
        rooms = {node: room(node, request.gpus, threads) for node in nodes}
        # GPU workers go on as few nodes as possible, even if spreading gave each more threads.
        by = {node: node.gpus for node in nodes} if request.gpus else rooms
        order = sorted(nodes, key=lambda n: (-min(by[n], count), not n.is_drivers, n.host, n.id))
        slots = [node for node in order for _ in range(rooms[node])][:count]
        tight = [node for node in order for _ in range(room(node, request.gpus, 1))][:count]
        if len(slots) == count and (not request.gpus or request.threads or slots == tight):
            return Placement(slots, threads, request.gpus)
    return None


def count_of(nodes: list[Node], request: ResourceRequest) -> int:
    """Return the number of workers that a request means on these nodes."""
    return request.workers or max(1, capacity(nodes, request) if request.gpus else 1)


def capacity(nodes: list[Node], request: ResourceRequest) -> int:
    return sum(room(node, request.gpus, request.threads or 1) for node in nodes)


def room(node: Node, gpus: bool, threads: int) -> int:
    return min(node.gpus, node.cpus // threads) if gpus else node.cpus // threads


def shortage(nodes: list[Node], request: ResourceRequest) -> str:
    """Describe what a request needs and what the nodes have free."""
    count = count_of(nodes, request)
    threads = request.threads or 1
    needs = f"{count * threads} CPUs"
    has = f"{sum(n.cpus for n in nodes)} of {sum(n.all_cpus for n in nodes)} CPUs"
    if request.gpus:
        needs = f"{count} GPUs and {needs}"
        has = f"{sum(n.gpus for n in nodes)} of {sum(n.all_gpus for n in nodes)} GPUs and {has}"
    return (
        f"{count} workers need {needs} ({threads} each, on one node), and the "
        f"cluster's {len(nodes)} nodes have {has} free: room for "
        f"{capacity(nodes, request)}"
    )
