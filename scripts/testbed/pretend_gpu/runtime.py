"""What `torch.cuda` and NCCL answer on the pretend GPU. All of its work is done at once."""

import ctypes
import os
import time
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from scripts.testbed.pretend_gpu import atomics

NAME = "pretend GPU"
MEMORY = 8 << 30
_pinned: dict[int, int] = {}  # bytes by address


def install(library: str) -> None:
    ctypes.CDLL(library)
    counters = torch.ops.pretend_gpu
    stream = _Stream()
    bfloat16 = os.environ.get("PRETEND_GPU_BFLOAT16") != "0"
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "current_stream": stream,
        "get_device_name": NAME,
        "get_device_capability": (9, 0),
        "get_device_properties": SimpleNamespace(name=NAME, total_memory=MEMORY, major=9, minor=0),
        "is_bf16_supported": bfloat16,
        "is_current_stream_capturing": False,
        "cudart": SimpleNamespace(cudaHostRegister=_register, cudaHostUnregister=_pinned.pop),
        "stream": nullcontext(),
        "synchronize": None,
        "_lazy_init": None,
    }
    calls = {name: lambda *_, _it=answer, **__: _it for name, answer in answers.items()}
    vars(torch.cuda).update(
        calls,
        Stream=_Stream,
        Event=_Event,
        mem_get_info=lambda *_: (MEMORY - counters.allocated(), MEMORY),
        memory_allocated=lambda *_: counters.allocated(),
        max_memory_allocated=lambda *_: counters.peak(),
        reset_peak_memory_stats=lambda *_: counters.reset_peak(),
    )
    for name, method in (
        ("record_stream", lambda tensor, _: _require_on_device(tensor)),
        ("is_pinned", _is_pinned),
        ("pin_memory", Tensor.clone),
    ):
        setattr(Tensor, name, method)
    vars(dist)["ProcessGroupNCCL"] = _Nccl
    if os.environ.get("PRETEND_GPU_ATOMICS") == "1":
        atomics.install()


class _Event:
    def __init__(self, **_: Any) -> None:
        self._time = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, later: "_Event") -> float:
        return (later._time - self._time) * 1000


class _Stream:
    def __init__(self, *_: Any) -> None:
        pass

    def record_event(self, event: _Event) -> _Event:
        return event

    def wait_event(self, _: _Event) -> None:
        pass

    def wait_stream(self, _: "_Stream") -> None:
        pass

    def synchronize(self) -> None:
        pass


class _Nccl:
    """gloo on loopback, taking only what NCCL takes."""

    Options = SimpleNamespace

    def __init__(self, store: dist.Store, rank: int, size: int, given: Any) -> None:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device("127.0.0.1")]
        options._timeout = given._timeout
        self._group = gloo(store, rank, size, options)

    def eager_connect_single_device(self, _: torch.device) -> None:
        pass

    def send(self, tensors: list[Tensor], *args: int) -> Any:
        return self._group.send([_on_host(*tensors)], *args)

    def recv(self, tensors: list[Tensor], *args: int) -> Any:
        return self._group.recv([_on_host(*tensors)], *args)

    def broadcast(self, tensor: Tensor, root: int) -> Any:
        return self._group.broadcast(_on_host(tensor), root)

    def allreduce(self, tensors: list[Tensor]) -> Any:
        return self._group.allreduce([_on_host(*tensors)])

    def reduce(self, tensor: Tensor, root: int) -> Any:
        return self._group.reduce(_on_host(tensor), root)

    def abort(self) -> None:
        self._group.abort()


def _on_host(tensor: Tensor) -> Tensor:
    """The same memory."""
    _require_on_device(tensor)
    if not tensor.is_contiguous():
        raise ValueError("Tensors must be contiguous")
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype)


def _require_on_device(tensor: Tensor) -> None:
    if not tensor.is_cuda:
        raise RuntimeError(f"expected a tensor on the GPU, not on {tensor.device}")


def _register(address: int, nbytes: int, _: int) -> int:
    _pinned[address] = nbytes
    return 0


def _is_pinned(tensor: Tensor) -> bool:
    return any(0 <= tensor.data_ptr() - at < nbytes for at, nbytes in list(_pinned.items()))
