"""A worker's host memory and files, without their bytes: weights are neither read nor written."""

import mmap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from scripts.testbed.pretend_gpu.values import INDEX_TYPES
from workers.formats.shards import Shard, ShardUploader, ShardWriter
from workers.formats.source_reader import SourceReader
from workers.runtime.pinned_pool import HostPool
from workers.runtime.tensors import TensorInfo

_REAL_BYTES = 1 << 16  # a smaller buffer or read is an ordinary one
_MAP_NORESERVE = 0x4000  # which Python names only from 3.13 on


class HollowBuffer(Tensor):
    """Pinned memory that the host does not write to, and that therefore takes no room."""

    def is_pinned(self, device: Any = None) -> bool:
        return True

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        writes = func in (Tensor.copy_, Tensor.index_add_) or kwargs.get("out") is not None
        target = kwargs.get("out", args[0]) if writes else None
        with torch._C.DisableTorchFunctionSubclass():
            is_on_host = not any(isinstance(each, Tensor) and each.is_cuda for each in args)
            if isinstance(target, cls) and is_on_host:
                return target
            result = func(*args, **kwargs)
            return _with_hollow_views(result, args[0]) if args else result


def _with_hollow_views(result: Any, buffer: Any) -> Any:
    """Views of a hollow buffer are hollow too, and nothing else that is made from one is."""
    if type(result) is tuple:
        return tuple(_with_hollow_views(each, buffer) for each in result)
    if type(result) is Tensor and isinstance(buffer, HollowBuffer):
        is_view = result.untyped_storage() is buffer.untyped_storage()
        return result.as_subclass(HollowBuffer) if is_view else result
    return result


class HollowPool(HostPool):
    def __init__(self) -> None:
        super().__init__(None)

    def buffer(self, info: TensorInfo) -> Tensor:
        if info.nbytes < _REAL_BYTES or info.dtype in INDEX_TYPES:
            return torch.zeros(info.shape, dtype=info.dtype)
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        flat = torch.frombuffer(mmap.mmap(-1, info.nbytes, flags), dtype=info.dtype)
        return flat.view(info.shape).as_subclass(HollowBuffer)

    def stage(self, infos: Sequence[TensorInfo]) -> list[Tensor]:
        return list(map(self.buffer, infos))


class HollowReader(SourceReader):
    """For a checkpoint of placeholders, whose weights are all zeros."""

    def read_into(self, path: Path, offset: int, out: memoryview) -> int:
        return super().read_into(path, offset, out) if out.nbytes < _REAL_BYTES else out.nbytes


class _EmptyShards(ShardWriter):
    def add(self, name: str, tensor: Tensor) -> None:
        """A tensor that is copied from the source was never read, and might hold NaN."""
        super().add(name, torch.zeros_like(tensor) if tensor.is_cpu else tensor)


class HollowUploader(ShardUploader):
    def writer(self, stem: str) -> ShardWriter:
        return _EmptyShards(self._save, stem, self._copier, self._thread)

    def _save(self, stem: str, tensors: dict[str, Tensor]) -> Shard:
        tensors.clear()
        path = self._inbox / f"{stem}.safetensors"
        path.touch()
        return Shard(path.name, 0, "")
