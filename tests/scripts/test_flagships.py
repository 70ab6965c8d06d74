"""The flagships' published forms. Loading them needs the vLLM check's environment."""

import math

import pytest

from scripts.flagships import configs
from scripts.flagships.__main__ import check
from scripts.flagships.forms import published_tensors
from scripts.vllm_check import client


def test_minimax_m2_has_as_many_tensors_and_values_as_its_published_files():
    tensors = published_tensors(configs.MINIMAX_M2)
    assert len(tensors) == 96_103
    assert sum(math.prod(each.shape) for each in tensors.values()) == 228_703_644_928


@pytest.mark.skipif(not client.interpreter().exists(), reason="needs scripts/vllm_check/setup.sh")
def test_vllm_loads_a_flagship_and_its_draft(tmp_path, capsys):
    with client.judges(["H100"]) as panel:
        assert check(["glm-4.5"], tmp_path, panel["H100"]) == 0
    assert capsys.readouterr().out.count("its draft: loads right") == 2
