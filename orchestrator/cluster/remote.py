"""Typed calls to objects that live on the workers. A call names the method, not a string."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Concatenate, Generic, TypeVar

from workers.runtime.call import Args, Call, Result

Role = TypeVar("Role", covariant=True)
Label = TypeVar("Label")
Answer = TypeVar("Answer", covariant=True)


class Ticket(Generic[Answer]):
    """A call that has been queued. `handle` is what its pool knows it by."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle


class Remote(ABC, Generic[Role]):
    """One object on each worker. A worker runs the calls that are submitted to it in order."""

    size: int

    @abstractmethod
    def send(self, rank: int, call: Call[Role, Result]) -> Ticket[Result]:
        """Queue a call."""

    @abstractmethod
    def as_completed(
        self, tickets: Mapping[Ticket[Result], Label]
    ) -> Iterator[tuple[Label, Result]]:
        """Each ticket's label and result as it arrives. Raises if a call fails or a worker dies."""

    def gather(self, tickets: Iterable[Ticket[Result]]) -> list[Result]:
        results = dict(self.as_completed({ticket: at for at, ticket in enumerate(tickets)}))
        return [results[at] for at in range(len(results))]

    def submit(
        self,
        rank: int,
        method: Callable[Concatenate[Role, Args], Result],
        /,
        *args: Args.args,
        **kwargs: Args.kwargs,
    ) -> Ticket[Result]:
        return self.send(rank, Call(method, *args, **kwargs))

    def call(
        self,
        rank: int,
        method: Callable[Concatenate[Role, Args], Result],
        /,
        *args: Args.args,
        **kwargs: Args.kwargs,
    ) -> Result:
        return self.gather([self.submit(rank, method, *args, **kwargs)])[0]

    def call_all(
        self,
        method: Callable[Concatenate[Role, Args], Result],
        /,
        *args: Args.args,
        **kwargs: Args.kwargs,
    ) -> list[Result]:
        """Every worker's result, by rank."""
        call = Call(method, *args, **kwargs)
        return self.gather([self.send(rank, call) for rank in range(self.size)])
