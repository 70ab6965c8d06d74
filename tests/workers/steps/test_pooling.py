import pytest

from workers.formats.shards import SHARD_BYTES
from workers.steps.writer import writers_of


@pytest.mark.parametrize(
    ("shares", "first", "writers"),
    [
        ([0.1, 0.1, 0, 0.1], 2, [2, 2, 2, 2]),
        ([0.4, 0.4, 0.4, 0.4], 1, [3, 1, 1, 3]),
        ([1.4, 1.4, 0.1, 0.1], 0, [0, 1, 2, 2]),
    ],
)
def test_only_results_that_fit_a_shard_together_move(shares, first, writers):
    assert writers_of([int(each * SHARD_BYTES) for each in shares], first) == writers
