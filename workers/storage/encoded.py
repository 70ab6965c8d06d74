"""A dense tensor as the stored bytes behind it, and a function that decodes them on any device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

from torch import Tensor

from workers.runtime.tensor_info import TensorInfo
from workers.storage.headers import StoredTensor


@dataclass(frozen=True)
class Part:
    """A stored tensor, or a run of its first dimension."""

    tensor: StoredTensor
    rows: range | None = None

    @property
    def info(self) -> TensorInfo:
        return self.tensor.info_of(self.rows)

    def read(self) -> Tensor:
        return self.tensor.read(self.rows)

    def read_into(self, out: Tensor) -> None:
        self.tensor.read_into(out, self.rows)


@dataclass(frozen=True)
class Encoded:
    """The stored parts of a dense tensor, and how to decode them.

    `decode` takes the parts' values, reads no file, and works on the device that they are on.

    Without it there is one part, whose elements are the tensor's, in order. With no parts it is
    a function that reads and decodes on the host.
    """

    parts: tuple[Part, ...]
    decode: Callable[..., Tensor] | None = None

    @property
    def nbytes(self) -> int:
        return sum(part.info.nbytes for part in self.parts)

    def value(self, *stored: Tensor) -> Tensor:
        return stored[0] if self.decode is None else self.decode(*stored)

    def read(self) -> Tensor:
        return self.value(*(part.read() for part in self.parts))

    def is_stored_as(self, out: Tensor) -> bool:
        """Whether the stored bytes are the very bytes that `out` should hold."""
        return self.decode is None and self.parts[0].info.dtype == out.dtype and out.is_contiguous()

    def read_into(self, out: Tensor) -> None:
        """Decode on the host."""
        if out.is_cpu and self.is_stored_as(out):
            self.parts[0].read_into(out)
        else:
            self.decode_into(out, *(part.read() for part in self.parts))

    def decode_into(self, out: Tensor, *stored: Tensor) -> None:
        out.copy_(self.value(*stored).reshape(out.shape))

    def then(self, change: Callable[[Tensor], Tensor]) -> "Encoded":
        return Encoded(self.parts, lambda *stored: change(self.value(*stored)))

    def rows(self, rows: range | None) -> "Encoded":
        """Decode all of it, and keep a range of its first dimension."""
        return self if rows is None else self.then(lambda values: values[rows.start : rows.stop])

    @staticmethod
    def joined(members: Sequence["Encoded"], join: Callable[[list[Tensor]], Tensor]) -> "Encoded":
        def decode(*stored: Tensor) -> Tensor:
            values = iter(stored)
            return join([each.value(*islice(values, len(each.parts))) for each in members])

        return Encoded(tuple(part for each in members for part in each.parts), decode)


# A view of a tensor that is being filled, and what goes there. It is a matrix, or plain bytes.
Fill = tuple[Tensor, Encoded]


def fill_on_host(fills: Sequence[Fill]) -> None:
    for view, encoded in fills:
        encoded.read_into(view)
