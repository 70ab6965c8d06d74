from contextlib import ExitStack

import pytest

from orchestrator import ShardedModel
from orchestrator.base.settings import Resources
from orchestrator.cluster.launch import open_pool
from orchestrator.sharded.owners import Owners
from orchestrator.source.model_info import ModelInfo

# Half of it holds two of a tiny Llama's blocks, but not one of a tiny Mixtral's.
SMALL_DEVICE = 800_000


@pytest.fixture(scope="package")
def _two_workers(cluster, tmp_path_factory):
    resources = Resources(workers=2, threads=1, device_memory=SMALL_DEVICE)
    with open_pool(resources) as pool:
        pool.start(resources, tmp_path_factory.mktemp("scratch"))
        yield pool


@pytest.fixture
def on_two(_two_workers):
    """`with on_two(folder)` is a `ShardedModel` on two actors, which start once for this folder."""

    def load(folder):
        owners = Owners(_two_workers, ModelInfo(folder, False).check(), None, None)
        stack = ExitStack()
        stack.callback(owners.finish)
        return ShardedModel(owners, stack)

    return load


@pytest.fixture
def on_one():
    return lambda folder, **options: ShardedModel.from_pretrained(
        folder, **{"workers": 1, "threads": 1} | options
    )


@pytest.fixture
def bytes_read():
    """`bytes_read(model)` is how much of the source a single worker has read so far."""

    def count(model):
        readers = model._owners.pool.worker.context.source_readers.values()
        return sum(reader.read_bytes.total() for reader in readers)

    return count
