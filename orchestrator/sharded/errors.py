"""Re-raising on the driver an exception from the worker that owns a block."""

from workers.errors import RunError
from workers.owner.role import Failure


class BlockError(RunError):
    """Where Python allows, it is also an instance of the original exception's class."""

    block: int | None

    def __str__(self) -> str:
        return self.args[0]


def block_error(failure: Failure, block: int | None, where: str) -> BlockError:
    kind = failure.kind
    try:
        both = type(BlockError.__name__, (BlockError, kind), {"__module__": "orchestrator"})
        error: Exception = kind.__new__(both)
    except TypeError:  # the two classes cannot be combined
        error = BlockError()
    assert isinstance(error, BlockError)
    error.args = (f"{kind.__name__} {where}: {failure.message}\n\n{failure.trace}",)
    error.block = block
    return error
