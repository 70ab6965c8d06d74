import pytest

from orchestrator.base.settings import Resources
from orchestrator.cluster.launch import open_pool
from workers.worker import Worker


def test_a_closed_worker_writes_nothing_more(tmp_path):
    resources = Resources(workers=1, threads=1)
    with open_pool(resources) as pool:
        pool.start(resources, tmp_path)
        pool.call(0, Worker.open_uploader, tmp_path, None)
        uploader = pool.worker.context.uploader
        assert uploader.after_writing(lambda: "open").result() == "open"
    with pytest.raises(RuntimeError, match="shutdown"):
        uploader.after_writing(lambda: None)
