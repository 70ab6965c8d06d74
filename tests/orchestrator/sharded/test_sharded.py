import json
import os
import signal
import threading

import pytest
import torch
from compressed_tensors.quantization import (
    initialize_module_for_quantization,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams
from torch import nn

from orchestrator import BlockError, InputError, RunError, ShardedModel, verify
from scripts.readback import decode, distance, load, logits, read_tensors

UP = "model.layers.{}.mlp.up_proj.weight"
IDS = torch.randint(3, 200, (2, 12), generator=torch.Generator().manual_seed(0))


def scale_up(block, index):
    block.mlp.up_proj.weight.mul_(index + 2)
    return os.getpid()


def edit_everything(block, index):
    block.mlp.up_proj.weight.data.mul_(0.5)
    block.mlp.down_proj.weight = nn.Parameter(block.mlp.down_proj.weight * 2)
    block.mlp.gate_proj.weight.data = block.mlp.gate_proj.weight.flip(0)
    block.self_attn.o_proj.bias = nn.Parameter(torch.full((64,), 0.1 * index))
    block.register_buffer("seen", torch.tensor([index]))
    block.input_layernorm = nn.LayerNorm(64, elementwise_affine=False)
    block.register_forward_hook(lambda module, args, output: output * 1.5)


def edited(folder, fn):
    model = load(folder)
    with torch.no_grad():
        for index, block in enumerate(model.model.layers):
            fn(block, index)
    return model


def assert_same_state(state, expected):
    assert state.keys() == expected.keys()
    for name in expected:
        assert torch.equal(state[name], expected[name]), name


def with_schemes(*presets):
    def fn(block, index):
        scheme = preset_name_to_scheme(presets[index % len(presets)], ["Linear"])
        if scheme.weights.group_size:
            scheme.weights.group_size = 32
        for layer in (m for m in block.modules() if isinstance(m, nn.Linear)):
            initialize_module_for_quantization(layer, scheme)
            groups = layer.weight.unflatten(1, (layer.weight_scale.shape[1], -1))
            scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
            layer.weight_scale.copy_(scale)
            layer.weight_zero_point.copy_(zero)

    return fn


@pytest.fixture
def sharded(tiny):
    with ShardedModel.from_pretrained(tiny(), threads=1) as model:
        yield model


def test_two_owners_run_change_and_save_a_tied_model(cluster, tiny, rows, tmp_path):
    source = tiny(tie_word_embeddings=True)
    with ShardedModel.from_pretrained(source, workers=2, threads=1) as model:
        assert distance(logits(model), logits(load(source))) < 1e-6
        first, second, *rest = model.map_blocks(scale_up)
        assert rest == [first, second] and len({first, second, os.getpid()}) == 3
        plain = edited(source, scale_up)
        assert distance(logits(model), logits(plain)) < 1e-6
        assert_same_state(model.state_dict(), plain.state_dict())

        def fail(block, index, batches):
            block.mlp.up_proj.weight.mul_(index == 0)
            return 1 / (1 - index)

        with pytest.raises(ZeroDivisionError, match=r"(?s)in block 1 .*in fail"):
            model.calibrate(rows, fail)
        lock = threading.Lock()
        with pytest.raises(InputError, match="cannot be sent to a worker"):
            model.map_blocks(lambda block, index: lock)
        model.save_pretrained(tmp_path / "out")
    assert "lm_head.weight" not in read_tensors(tmp_path / "out")
    assert_same_state(load(tmp_path / "out").state_dict(), plain.state_dict())


def test_after_an_owner_dies_nothing_answers_with_the_source(cluster, tiny, tmp_path):
    with ShardedModel.from_pretrained(tiny(), workers=2, threads=1) as model:
        weights = model.weights_map
        os.kill(model.map_blocks(scale_up)[1], signal.SIGKILL)
        for call in (
            lambda: weights[UP.format(1)],
            lambda: weights[UP.format(0)],
            lambda: model(IDS),
            model.state_dict,
            lambda: model.map_blocks(scale_up),
            lambda: model.save_pretrained(tmp_path / "out"),
        ):
            with pytest.raises(RunError, match="changes are lost"):
                call()
    assert not list(tmp_path.iterdir())


def test_a_real_model_gives_the_plain_logits(cluster, real_model):
    with ShardedModel.from_pretrained(real_model, workers=2, dtype="float32") as model:
        assert distance(logits(model), logits(load(real_model))) < 1e-5
        last = model.weights_map["distilbert.transformer.layer.5.ffn.lin1.weight"]
        assert last.dtype == torch.float32


@pytest.mark.parametrize("host_memory", [None, 1], ids=["host", "disk"])
def test_every_kind_of_change_is_kept(tiny, tmp_path, host_memory):
    plain = edited(tiny(), edit_everything)
    with ShardedModel.from_pretrained(tiny(), threads=1, host_memory=host_memory) as model:
        model.map_blocks(edit_everything)
        assert distance(logits(model), logits(plain)) < 1e-6
        assert_same_state(model.state_dict(), plain.state_dict())
        model.map_blocks(scale_up)
        model.save_pretrained(tmp_path / "out")
    with torch.no_grad():
        for index, block in enumerate(plain.model.layers):
            scale_up(block, index)
    assert_same_state(read_tensors(tmp_path / "out"), plain.state_dict())


@pytest.mark.parametrize("changed_before", [False, True])
def test_a_failed_function_leaves_its_block_as_it_was(sharded, changed_before):
    if changed_before:
        sharded.map_blocks(scale_up)
    state, before = sharded.state_dict(), logits(sharded)

    def fail(block, index):
        if index == 2:
            edit_everything(block, index)
            block.self_attn.q_proj.forward = torch.zeros_like
            block.half()
            raise KeyError("no such thing")

    with pytest.raises(KeyError, match=r"(?s)model\.layers\.2.*no such thing.*in fail") as caught:
        sharded.map_blocks(fail)
    assert isinstance(caught.value, BlockError) and caught.value.block == 2
    assert_same_state(sharded.state_dict(), state)
    assert torch.equal(logits(sharded), before)


def test_calibrate_gives_each_block_what_the_changed_ones_before_it_give(sharded, tiny):
    def fn(block, index, batches):
        ((args, _),) = batches
        scale_up(block, index)
        return args[0]

    inputs = sharded.calibrate([{"input_ids": IDS}], fn, no_shuffle=True)
    expected = edited(tiny(), scale_up)(IDS, output_hidden_states=True).hidden_states
    torch.testing.assert_close(inputs, list(expected[:4]))


def test_calibrate_never_pads(sharded, rows):
    counts = sharded.calibrate(
        rows, lambda b, i, batches: sum(a[0][..., 0].numel() for a, _ in batches)
    )
    assert counts == [sum(map(len, rows))] * 4


def test_forward_takes_what_the_model_takes(sharded, tiny):
    mask = torch.ones_like(IDS)
    mask[0, :4] = 0
    options = {"attention_mask": mask, "labels": IDS, "output_hidden_states": True}
    ours, plain = sharded(IDS, **options), load(tiny())(IDS, **options)
    torch.testing.assert_close((ours.loss, ours.hidden_states), (plain.loss, plain.hidden_states))
    with pytest.raises(InputError, match="use_cache"):
        sharded(IDS, use_cache=True)
    with pytest.raises(IndexError, match="in block 0"):
        sharded(IDS + 1000)
    assert distance(logits(sharded), logits(load(tiny()))) < 1e-6


def test_what_is_read_is_a_copy(sharded):
    sharded.map_blocks(scale_up)
    before = sharded.weights_map[UP.format(0)]
    sharded.weights_map[UP.format(0)].zero_()
    sharded.map_blocks(lambda block, index: block.mlp.up_proj.weight)[0].zero_()
    assert before.any() and torch.equal(sharded.weights_map[UP.format(0)], before)


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "gpt_oss", "llava"])
def test_changes_come_back_under_the_checkpoints_names(tiny, tmp_path, family):
    def halve(block, index):
        for parameter in block.parameters():
            parameter.mul_(0.5)

    source = read_tensors(tiny(family))
    with ShardedModel.from_pretrained(tiny(family), threads=1) as model:
        model.map_blocks(halve)
        state = dict(model.weights_map)
        model.save_pretrained(tmp_path / "out")
    in_text_block = {key: ".layers." in key and "vision" not in key for key in source}
    expected = {key: value * 0.5 if in_text_block[key] else value for key, value in source.items()}
    assert_same_state(state, expected)
    assert_same_state(read_tensors(tmp_path / "out"), expected)


def test_an_added_tensor_is_named_after_its_stored_relatives(tiny):
    def add(block, index):
        block.mlp.gate.register_buffer("load", torch.ones(4))

    with ShardedModel.from_pretrained(tiny("mixtral"), threads=1) as model:
        model.map_blocks(add)
        assert "model.layers.0.block_sparse_moe.gate.load" in model.weights_map


def test_a_state_dict_that_cannot_fit_is_refused_with_the_figures(sharded):
    with pytest.raises(InputError, match=r"needs [\d.]+ KiB, and 10\.0 KiB is allowed"):
        sharded.state_dict(max_memory="10KiB")


@pytest.mark.parametrize(
    ("presets", "options", "layout"),
    [
        (["W4A16"], {}, "pack-quantized"),
        (["W4A16_ASYM"], {}, "pack-quantized"),
        (["FP8_DYNAMIC"], {}, "float-quantized"),
        (["W8A16"], {"quantization_format": "naive-quantized"}, "naive-quantized"),
        (["W4A16", "FP8_DYNAMIC"], {}, "mixed-precision"),
        (["W4A16"], {"save_compressed": False}, "dense"),
    ],
)
def test_blocks_with_schemes_are_saved_compressed(
    sharded, tiny, tmp_path, presets, options, layout
):
    sharded.map_blocks(with_schemes(*presets))
    sharded.save_pretrained(tmp_path / "out", **options)
    config = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    assert config["format"] == layout and "lm_head" in config["ignore"]
    assert verify(tmp_path / "out")["quantized"] == 28
    reloaded = logits(load(tmp_path / "out"))
    assert distance(reloaded, logits(edited(tiny(), with_schemes(*presets)))) < 1e-5
    assert distance(reloaded, logits(sharded)) < 1e-5 < distance(reloaded, logits(load(tiny())))
    if layout == "pack-quantized":
        key = UP.format(0)
        assert 0 < distance(decode(tmp_path / "out")[key], read_tensors(tiny())[key]) < 0.15


def test_a_save_that_cannot_be_right_is_refused_and_loses_nothing(sharded, tiny, tmp_path):
    sharded.map_blocks(with_schemes("W4A16"))
    for options, message in (
        ({"quantization_format": "zip"}, "no format is called 'zip'"),
        ({"quantization_format": "float-quantized"}, "cannot hold the scheme"),
        ({"state_dict": {f"{UP.format(3)}_scale": torch.zeros(128, 2)}}, "holds a zero"),
    ):
        with pytest.raises(InputError, match=message):
            sharded.save_pretrained(tmp_path / "out", **options)
        assert not list(tmp_path.iterdir())
    with pytest.raises(InputError, match="holds the input"):
        sharded.save_pretrained(tiny(), overwrite=True)
    sharded.save_pretrained(tmp_path / "out")
    assert verify(tmp_path / "out")["quantized"] == 28


def test_a_given_state_dict_may_use_the_models_own_names(tiny, tmp_path):
    source = tiny("mixtral", tie_word_embeddings=True)
    state = {name: value * 0.5 for name, value in load(source).state_dict().items()}
    with ShardedModel.from_pretrained(source, threads=1) as model:
        model.save_pretrained(tmp_path / "out", state_dict=state)
    assert read_tensors(tmp_path / "out").keys() == read_tensors(source).keys()
    assert_same_state(load(tmp_path / "out").state_dict(), state)


def test_changes_that_no_checkpoint_could_hold_are_refused(tiny):
    def drop_an_expert(block, index):
        block.mlp.experts.down_proj = nn.Parameter(block.mlp.experts.down_proj[1:])

    with ShardedModel.from_pretrained(tiny("mixtral"), threads=1) as model:
        with pytest.raises(InputError, match="must keep its parts and its shape"):
            model.map_blocks(drop_an_expert)
        with pytest.raises(InputError, match="change the block in place"):
            model.map_blocks(lambda block, index: nn.Identity())
        assert_same_state(model.state_dict(), read_tensors(tiny("mixtral")))
    with pytest.raises(RunError, match="closed"):
        model(IDS)


def test_a_loaded_model_comes_with_its_changes_and_is_left_as_it_is(tiny, tmp_path):
    loaded = edited(tiny(tie_word_embeddings=True), scale_up)
    loaded.generation_config.max_new_tokens = 3
    before = {name: value.clone() for name, value in loaded.state_dict().items()}
    with ShardedModel.from_pretrained(loaded, threads=1, scratch_dir=tmp_path / "work") as model:
        assert distance(logits(model), logits(loaded)) < 1e-6
        assert torch.equal(model.generate(IDS), loaded.generate(IDS))
        model.map_blocks(scale_up)
        model.save_pretrained(tmp_path / "out")
    assert_same_state(loaded.state_dict(), before)
    saved = load(tmp_path / "out").state_dict()
    assert torch.equal(saved[UP.format(1)], 3 * before[UP.format(1)])
    assert not list((tmp_path / "work").rglob("*.safetensors"))
    with pytest.raises(InputError, match="a loaded transformers model, not Linear"):
        ShardedModel.from_pretrained(nn.Linear(2, 2))
