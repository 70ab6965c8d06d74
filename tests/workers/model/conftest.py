import shutil

import pytest
import torch
from safetensors.torch import save_file

from scripts.readback import read_tensors


@pytest.fixture
def edited(tmp_path_factory):
    """`edited(source, change)` is a copy of a model whose tensors `change` has had."""

    def make(source, change):
        folder = shutil.copytree(source, tmp_path_factory.mktemp("edited") / "model")
        tensors = read_tensors(source)
        tensors = {key: value.clone() for key, value in tensors.items()}
        change(tensors)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder

    return make


@pytest.fixture(scope="session")
def picks():
    """`picks(model, name, rows)` counts the tokens that stock transformers sends to each expert."""

    @torch.no_grad()
    def count(model, name, rows):
        experts = model.get_submodule(name)
        seen = []
        with experts.register_forward_pre_hook(lambda _, args: seen.append(args[1])):
            model(torch.tensor(rows), use_cache=False)
        return seen[0].flatten().bincount(minlength=64)[: len(experts.down_proj)]

    return count
