import copy

import pytest
import torch
from torch import nn

from orchestrator import InputError
from scripts.readback import distance, load, logits, read_tensors
from scripts.tiny import token_rows

SMALL = {"device_memory": 200_000}  # half of it holds no tiny block with its experts
ROWS = token_rows([16] * 6)


def experts_of(block):
    return next(module for name, module in block.named_modules() if name.endswith("experts"))


def halve(block, index):
    for parameter in block.parameters():
        parameter.data.mul_(0.5)


def edited(folder, *fns):
    model = load(folder)
    with torch.no_grad():
        for fn in fns:
            for index, block in enumerate(model.get_decoder().layers):
                fn(block, index)
    return model


def streams(sharded):
    return all(sharded._owners.pool.worker._role._model.banks)


@pytest.mark.parametrize(
    ("family", "host_memory"),
    [("mixtral", None), ("mixtral", 1), ("gpt_oss", None), ("qwen3_vl_moe", None)],
)
def test_streamed_experts_run_change_and_save(on_one, tiny, tmp_path, family, host_memory):
    source = tiny(family, layers=2)
    with on_one(source, host_memory=host_memory, **SMALL) as sharded:
        assert distance(logits(sharded), logits(load(source))) < 1e-5
        sharded.map_blocks(halve)
        sharded.map_blocks(lambda block, index: None)
        sharded.map_blocks(halve)
        assert streams(sharded)
        assert distance(logits(sharded), logits(edited(source, halve, halve))) < 1e-5
        sharded.save_pretrained(tmp_path / "out")
    expected = {k: v / 4 if ".layers." in k else v for k, v in read_tensors(source).items()}
    torch.testing.assert_close(read_tensors(tmp_path / "out"), expected, rtol=0, atol=0)


def test_experts_are_read_only_when_routed_to_and_once_for_all_batches(on_one, bytes_read, tiny):
    source = tiny("mixtral", layers=2, num_local_experts=16)
    sizes = {name: each.nbytes for name, each in read_tensors(source).items()}
    experts = sum(size for name, size in sizes.items() if ".experts." in name)
    others = sum(sizes.values()) - experts

    def read_by(call):
        before = bytes_read(sharded)
        call()
        return bytes_read(sharded) - before

    def run(block, index, batches):
        assert len([block(*args, **kwargs) for args, kwargs in batches]) == len(ROWS)

    with on_one(source, device_memory=1_200_000) as sharded:
        assert read_by(lambda: sharded(torch.tensor([[5]]))) == others + experts * 2 // 16
        assert read_by(lambda: sharded.map_blocks(lambda block, index: None)) <= 2 * others
        whole = read_by(lambda: sharded.calibrate(ROWS, run, schedule="pipeline", batch_tokens=16))
        assert experts / 2 < whole <= experts + 2 * others
        assert sharded._owners.pool.worker._role._model.dispatch.peak_bytes <= 600_000


def test_a_function_sees_its_own_changes_at_once(on_one, tiny):
    def fn(block, index, batches):
        def outputs(module):
            return [module(*args, **kwargs) for args, kwargs in batches]

        found = [outputs(block)]
        experts_of(block).down_proj_bias.add_(1)
        found.append(outputs(block))
        block.post_attention_layernorm.weight.mul_(2)
        found.append(outputs(block))
        before = copy.deepcopy(block)
        experts_of(block).down_proj[1].zero_()
        return [*found, outputs(block), outputs(before)]

    results = []
    for options in ({}, SMALL):
        with on_one(tiny("gpt_oss", layers=2), **options) as sharded:
            results.append(sharded.calibrate(ROWS, fn, batch_tokens=32))
            assert streams(sharded) == bool(options)
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_a_failed_function_leaves_streamed_experts_as_they_were(on_one, tiny):
    def fail(block, index):
        halve(block, index)
        raise KeyError("no such thing")

    def drop_an_expert(block, index):
        block.mlp.experts.down_proj = nn.Parameter(block.mlp.experts.down_proj[1:])

    source = tiny("mixtral", layers=2)
    with on_one(source, **SMALL) as sharded:
        sharded.map_blocks(halve)
        state = sharded.state_dict()
        with pytest.raises(KeyError):
            sharded.map_blocks(fail)
        with pytest.raises(InputError, match="must keep its parts and its shape"):
            sharded.map_blocks(drop_an_expert)
        torch.testing.assert_close(sharded.state_dict(), state, rtol=0, atol=0)
        assert streams(sharded)
        assert distance(logits(sharded), logits(edited(source, halve))) < 1e-5


def narrow(block, index):
    experts = block.mlp.experts
    experts.gate_up_proj = nn.Parameter(experts.gate_up_proj[..., :128].clone())
    experts.gate_up_proj_bias = nn.Parameter(experts.gate_up_proj_bias[:, :128].clone())
    experts.down_proj = nn.Parameter(experts.down_proj[:, :64].clone())


def wrap(block, index):
    class Doubled(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, *args, **kwargs):
            return 2 * self.inner(*args, **kwargs)

    block.mlp.experts = Doubled(block.mlp.experts)


def own_forward(block, index):
    def forward(x):
        return x @ block.mlp.experts.down_proj[0, :64], None

    block.mlp.forward = forward


@pytest.mark.parametrize("change", [narrow, wrap, own_forward])
def test_experts_that_can_no_longer_be_streamed_load_whole(on_one, tiny, caplog, change):
    source = tiny("gpt_oss", layers=2)
    plain = edited(source, halve, change, halve)
    with on_one(source, **SMALL) as sharded:
        for fn in (halve, change, halve):
            sharded.map_blocks(fn)
        assert "its block now loads whole" in caplog.text
        assert distance(logits(sharded), logits(plain)) < 1e-5
        torch.testing.assert_close(sharded.state_dict(), plain.state_dict(), rtol=0, atol=0)
