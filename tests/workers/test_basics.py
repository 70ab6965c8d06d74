import subprocess
import sys
from pathlib import Path

import pytest

from workers.errors import InputError
from workers.runtime.memory import free_host_bytes
from workers.runtime.sizes import parse_size


def test_workers_import_neither_the_driver_nor_ray():
    code = """
import importlib, pkgutil, sys, workers
for module in pkgutil.walk_packages(workers.__path__, "workers."):
    importlib.import_module(module.name)
print(sorted({"ray", "orchestrator", "workers"} & sys.modules.keys()))
"""
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root) == b"['workers']\n"


@pytest.mark.parametrize(
    ("text", "nbytes"), [("20GB", 20 * 10**9), ("20 GiB", 20 << 30), ("1.5kib", 1536), (7, 7)]
)
def test_sizes(text, nbytes):
    assert parse_size(text) == nbytes


@pytest.mark.parametrize("text", ["", "-1GB", "1,5GB", "lots"])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(InputError, match="not a size"):
        parse_size(text)


def test_a_containers_limit_bounds_the_free_memory(tmp_path):
    files = {"max": "1000", "current": "700", "stat": "anon 500\ninactive_file 200\n"}
    for name, text in files.items():
        (tmp_path / f"memory.{name}").write_text(text)
    assert free_host_bytes(tmp_path) == 500
