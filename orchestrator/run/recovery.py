"""Whether a run goes on after a failure."""

from workers.errors import RunError, WorkerCrashed, first_line

_REPEATS = 3  # a worker may be lost this often with no block finished in between


class Restarts:
    def __init__(self, most: int) -> None:
        self._most = most
        self.causes: list[str] = []
        self._streak: list[str] = []
        self._mark: int | None = None

    def allow(self, error: RunError, blocks_done: int, is_one_device: bool = False) -> None:
        """Count a restart, or raise with the cause if there is no use in another.

        If it `is_one_device` that has failed, a later attempt can leave that out.
        """
        cause = first_line(error)
        if blocks_done != self._mark or is_one_device:
            self._streak = []
            self._mark = blocks_done
        crashed_alike = isinstance(error, WorkerCrashed) and cause in self._streak
        self._streak += [] if is_one_device else [cause]
        if crashed_alike or len(self._streak) >= _REPEATS:
            why = f"it failed {len(self._streak)} times at the same point"
        elif len(self.causes) >= self._most:
            why = f"--max-restarts allows {self._most} restarts"
        else:
            self.causes.append(cause)
            return
        kind = type(error)
        raise kind(f"{error}\nThe run stops, as {why}. The same command resumes it") from None
