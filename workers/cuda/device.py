"""The calls to one GPU: measuring its memory, its streams, and its attention kernels."""

import gc
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from torch import Tensor

StreamName = Literal["compute", "in", "out"]
_FUSED_BACKWARDS = (
    "ScaledDotProductFlashAttentionBackward",
    "ScaledDotProductEfficientAttentionBackward",
)


def free_bytes(device: torch.device) -> int:
    """Return the GPU memory that this process can still use. Call it only as a job starts.

    CUDA counts all that torch has cached as taken, such as the memory of an earlier job or of an
    attempt that ran out of it. So the cache is emptied, and what cannot be given back, because a
    live tensor shares its segment, is counted as free.
    """
    if torch.cuda.memory_allocated(device):
        gc.collect()  # an earlier job's hooks and modules form cycles, which hold weights
    torch.cuda.empty_cache()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def peak_bytes(device: torch.device, call: Callable[[], object]) -> int:
    """Return the most GPU memory that was allocated during the call, over what was before it."""
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    call()
    return torch.cuda.max_memory_allocated(device) - before


class CudaStreams:
    """A GPU's compute stream, and a side stream for each direction of copying.

    Work on a stream runs in order, some time after the call that queued it has returned.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._sides = {stream: torch.cuda.Stream(device) for stream in ("in", "out")}
        self._stalls: deque[tuple[Any, Any, str]] = deque()
        self._stalled: dict[str, float] = defaultdict(float)
        self._stalls_lock = threading.Lock()  # threads that receive activations also call `wait`

    def is_on_device(self, tensor: Tensor) -> bool:
        return tensor.is_cuda and self.device.index in (None, tensor.device.index)

    def is_pinned(self, tensor: Tensor) -> bool:
        return tensor.is_pinned()

    def empty(self, like: Tensor) -> Tensor:
        """Allocate device memory that the `in` stream may reuse as soon as the tensor is gone."""
        with torch.cuda.stream(self._stream("in")):
            return torch.empty(like.shape, dtype=like.dtype, device=self.device)

    def keep(self, tensor: Tensor, stream: StreamName) -> None:
        """Keep the tensor's memory from being reused until this stream has caught up."""
        tensor.record_stream(self._stream(stream))

    def copy(self, stream: StreamName, out: Tensor, source: Tensor) -> None:
        with torch.cuda.stream(self._stream(stream)):
            out.copy_(source, non_blocking=True)

    def run(self, stream: StreamName, work: Callable[..., object], *tensors: Tensor) -> None:
        """Queue the kernels of `work(*tensors)` on this stream, which owns what they allocate."""
        with torch.cuda.stream(self._stream(stream)):
            work(*tensors)

    def mark(self, stream: StreamName) -> Any:
        """Record an event that follows all that the stream has been given so far."""
        event = torch.cuda.Event(enable_timing=True, blocking=True)
        return self._stream(stream).record_event(event)

    def wait(self, stream: StreamName, event: Any, purpose: str | None = None) -> None:
        """Make the stream wait, but not the caller. With a `purpose`, the time lost is counted."""
        before = None if purpose is None or event.query() else self.mark(stream)
        self._stream(stream).wait_event(event)
        if before is not None and purpose is not None:
            with self._stalls_lock:
                self._stalls.append((before, self.mark(stream), purpose))
            self.stalled_seconds()

    def block(self, event: Any) -> None:
        event.synchronize()

    def is_done(self, event: Any) -> bool:
        return event.query()

    def stalled_seconds(self) -> dict[str, float]:
        """Return the time lost in the waits that have ended, by purpose."""
        with self._stalls_lock:
            while self._stalls and self._stalls[0][1].query():
                before, after, purpose = self._stalls.popleft()
                self._stalled[purpose] += before.elapsed_time(after) / 1000
            return dict(self._stalled)

    def _stream(self, stream: StreamName) -> Any:
        if stream == "compute":
            return torch.cuda.current_stream(self.device)
        return self._sides[stream]


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Turn off cuDNN's attention, unless the caller has turned off torch's fallback kernel.

    On an H100 torch tries cuDNN first. It builds a plan for each new shape, and every generated
    token brings one. Its backward also has no deterministic form.
    """
    cuda = torch.backends.cuda
    before = cuda.cudnn_sdp_enabled()
    cuda.enable_cudnn_sdp(before and not cuda.math_sdp_enabled())
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(before)


@contextmanager
def deterministic_attention_backward(outputs: Iterable[Tensor]) -> Iterator[None]:
    """Make the backward of each fused attention in these tensors' graph deterministic.

    By default those kernels sum the queries' gradients by atomic additions, in any order. torch's
    deterministic mode is on only while they run, since it makes other operations slower or raise.
    """
    before = torch.get_deterministic_debug_mode()

    def turn_on(*_: Any) -> None:
        # Unlike `use_deterministic_algorithms`, this does not import torch's compiler.
        torch.set_deterministic_debug_mode("error")

    def restore(*_: Any) -> None:
        torch.set_deterministic_debug_mode(before)

    with ExitStack() as stack:
        stack.callback(restore)
        for node in _graph_nodes(each for each in outputs if not each.is_cpu):
            if node.name().startswith(_FUSED_BACKWARDS):
                stack.enter_context(node.register_prehook(turn_on))
                stack.enter_context(node.register_hook(restore))
        yield


def _graph_nodes(outputs: Iterable[Tensor]) -> set[Any]:
    found: set[Any] = set()
    waiting: list[Any] = [each.grad_fn for each in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return found
