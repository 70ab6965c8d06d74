"""Reading weights from their source. A device is sent the stored bytes, and decodes them itself."""

from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from workers.runtime.copies import Copier, Transfer
from workers.runtime.tensor_info import TensorInfo
from workers.storage.encoded import Encoded, Fill


@runtime_checkable
class EncodedSource(Protocol):
    """A source that can give its stored bytes, and so leave the decoding to a device."""

    def fills(self, key: str, out: Tensor) -> list[Fill]:
        """Views that cover `out`, each with the stored bytes that go there. This reads nothing."""


def upload(copier: Copier, source: EncodedSource, key: str, info: TensorInfo) -> Transfer:
    """Start copying one weight, a matrix at a time, so that reading overlaps with copying."""
    out = copier.streams.empty(torch.empty(info.shape, dtype=info.dtype, device="meta"))
    for view, encoded in source.fills(key, out):
        _fill(copier, view, encoded)
    return Transfer([out], copier.streams.mark("in"))


def read_onto(copier: Copier | None, source: EncodedSource, key: str, info: TensorInfo) -> Tensor:
    """A weight that kernels queued from now on may use: on the copier's device, or the host."""
    if copier is not None:
        return copier.use(upload(copier, source, key, info), "weights")[0]
    out = torch.empty(info.shape, dtype=info.dtype)
    for view, encoded in source.fills(key, out):
        encoded.read_into(view)
    return out


def _fill(copier: Copier, view: Tensor, encoded: Encoded) -> None:
    if not encoded.parts or encoded.nbytes > view.nbytes or encoded.is_stored_as(view):
        # Decode on the host if the device cannot, or if that leaves no more bytes to copy.
        staged = copier.buffer(TensorInfo.of(view))
        encoded.read_into(staged)
        copier.to_device([staged], into=[view])
        return
    buffers = [copier.buffer(part.info) for part in encoded.parts]
    for part, buffer in zip(encoded.parts, buffers, strict=True):
        part.read_into(buffer)
    # The stream that copies also decodes, and owns the temporaries, so nothing here needs an event.
    copier.streams.run("in", encoded.decode_into, view, *copier.to_device(buffers).tensors)
