"""The size of a micro-batch on a GPU, from a measured peak."""

from orchestrator.cluster.crew import Crew
from orchestrator.data.samples import Inputs
from orchestrator.forecast.load import Load
from workers.model.local import ModelSpec
from workers.passes.sizing import SizingPass

MOST_TOKENS = 16384  # more would be no faster, and a pipeline would take longer to fill
_FIRST_BLOCKS = 8
# Beside a forward, the device holds the inputs of statistics and two more micro-batches in transit.
_HEADROOM = 2


def measured_batch_tokens(crew: Crew, spec: ModelSpec, load: Load, row: Inputs, spare: int) -> int:
    """`spare` is the device's bytes beyond the weights and the statistics.

    The result is a power of two, so that a little more or less free memory does not change it.
    """
    kinds = [(block.dense, len(block.experts)) for block in load.blocks[:_FIRST_BLOCKS]]
    crew.call(0, "assign", SizingPass, spec)
    each = crew.call(0, "act", "bytes_per_token", row, 1 + max(map(kinds.index, kinds)))
    tokens = int(spare / (_HEADROOM * load.streams * max(each, 1)))
    return min(1 << (max(tokens, 1).bit_length() - 1), MOST_TOKENS)
