import copy
import gc

import accelerate
import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from torch._dynamo.testing import CompileCounter

from scripts.readback import load, read_tensors
from scripts.tiny import tiny_model
from workers.errors import InputError
from workers.offload import (
    disable_hf_hook,
    get_offloaded_device,
    offloaded_dispatch,
    offloaded_state_dict,
    remove_dispatch,
    update_offload_parameter,
)
from workers.offload.hooks import hook_of
from workers.offload.models import find_stacks

IDS = torch.randint(3, 200, (2, 9), generator=torch.Generator().manual_seed(0))
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
tiers = pytest.mark.parametrize("tier", ["cpu", "disk"])


def build(kind):
    torch.manual_seed(0)
    if kind == "t5":
        config = transformers.T5Config(
            vocab_size=256, d_model=32, d_ff=64, num_layers=2, decoder_start_token_id=0
        )
        model = transformers.T5ForConditionalGeneration(config)
        return model.eval(), {"input_ids": IDS, "decoder_input_ids": IDS}
    if kind == "vit":
        config = transformers.ViTConfig(**SMALL, intermediate_size=64, image_size=32)
        model = transformers.ViTForImageClassification(config)
        return model.eval(), {"pixel_values": torch.randn(2, 3, 32, 32)}
    if kind == "gpt2":
        return tiny_model("gpt2"), {"input_ids": IDS}
    return tiny_model("llama", tie_word_embeddings=kind == "tied"), {"input_ids": IDS}


def stack(count=6, width=64):
    blocks = (nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(count))
    return nn.Sequential(*blocks)


def is_offloaded(model):
    return all(parameter.is_meta for parameter in model.parameters())


@tiers
@pytest.mark.parametrize("kind", ["tied", "untied", "gpt2", "t5", "vit"])
@torch.no_grad()
def test_a_dispatched_model_runs_and_saves_as_the_plain_one(kind, tier, tmp_path):
    model, inputs = build(kind)
    plain = copy.deepcopy(model)
    offloaded_dispatch(model, "cpu", tier)
    for _ in range(2):  # the second forward prefetches by the order of the first
        assert torch.equal(model(**inputs).logits, plain(**inputs).logits)
        assert is_offloaded(model)
    if model.can_generate():
        options = {"max_new_tokens": 4, "do_sample": False}
        assert torch.equal(model.generate(IDS, **options), plain.generate(IDS, **options))
    model.save_pretrained(tmp_path / "ours")
    plain.save_pretrained(tmp_path / "plain")
    torch.testing.assert_close(
        read_tensors(tmp_path / "ours"), read_tensors(tmp_path / "plain"), rtol=0, atol=0
    )
    remove_dispatch(model)
    assert len(list(model.parameters())) == len(list(plain.parameters()))
    assert torch.equal(copy.deepcopy(model)(**inputs).logits, plain(**inputs).logits)


@tiers
def test_a_tie_survives_an_update_a_new_dispatch_and_a_save(tier, tmp_path):
    model = offloaded_dispatch(build("tied")[0], "cpu", tier)
    value = torch.randn(256, 64)
    update_offload_parameter(model.lm_head, "weight", value)
    offloaded_dispatch(model, "cpu", "disk" if tier == "cpu" else "cpu")
    state = offloaded_state_dict(model)
    assert state["lm_head.weight"] is state["model.embed_tokens.weight"]
    model.save_pretrained(tmp_path)
    assert "lm_head.weight" not in read_tensors(tmp_path)
    assert torch.equal(load(tmp_path).model.embed_tokens.weight, value)


@tiers
@pytest.mark.parametrize("adapter_first", [True, False])
@torch.no_grad()
def test_a_lora_model_runs_and_saves(tier, adapter_first, tmp_path):
    config = LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    plain = get_peft_model(tiny_model("llama"), config).eval()
    plain.save_pretrained(tmp_path / "adapter")
    if adapter_first:
        model = offloaded_dispatch(copy.deepcopy(plain), "cpu", tier)
    else:
        base = offloaded_dispatch(tiny_model("llama"), "cpu", tier)
        model = PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert torch.equal(model(input_ids=IDS).logits, plain(input_ids=IDS).logits)
    options = {"input_ids": IDS, "max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(**options), plain.generate(**options))
    model.save_pretrained(tmp_path / "again")
    torch.testing.assert_close(read_tensors(tmp_path / "again"), read_tensors(tmp_path / "adapter"))
    merged = model.merge_and_unload()(input_ids=IDS).logits
    torch.testing.assert_close(merged, plain.merge_and_unload()(input_ids=IDS).logits)


@torch.no_grad()
def test_a_new_adapter_is_made_beside_offloaded_weights_or_with_them():
    config = LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    models = []
    for base in (offloaded_dispatch(tiny_model("llama"), "cpu"), tiny_model("llama")):
        torch.manual_seed(0)
        models.append(get_peft_model(base, config))
    assert torch.equal(*(model(input_ids=IDS).logits for model in models))
    config = LoraConfig(r=4, target_modules=["q_proj"])
    base = offloaded_dispatch(tiny_model("llama"), "cpu")
    with disable_hf_hook(base):
        model = get_peft_model(base, config)
    assert torch.equal(model(input_ids=IDS).logits, tiny_model("llama")(IDS).logits)
    assert is_offloaded(model)


def test_a_module_that_was_made_on_the_meta_device_is_refused():
    model = offloaded_dispatch(stack(), "cpu")
    model[0].append(nn.Linear(64, 64, device=model[0][0].weight.device))
    with pytest.raises(ValueError, match=r"0\.2\.weight.*inside disable_hf_hook"):
        model(torch.randn(3, 64))


@torch.no_grad()
def test_it_replaces_accelerates_dispatch():
    model, inputs = build("tied")
    expected = model(**inputs).logits
    offloaded_dispatch(accelerate.cpu_offload(model, torch.device("cpu")), "cpu", "disk")
    assert torch.equal(model(**inputs).logits, expected)
    assert remove_dispatch(model).lm_head.weight is model.model.embed_tokens.weight


@torch.no_grad()
def test_accelerates_own_helpers_work_on_it():
    plain = stack()
    model = offloaded_dispatch(copy.deepcopy(plain), "cpu", "disk")
    with accelerate.utils.align_module_device(model[1][0], "cpu"):
        assert not model[1][0].weight.is_meta
        for each in (model, plain):
            each[1][0].weight.data.mul_(2)
    assert is_offloaded(model)
    torch.testing.assert_close(offloaded_state_dict(model), dict(plain.state_dict()))


def test_each_stack_is_found():
    assert list(find_stacks(build("t5")[0])) == ["encoder.block", "decoder.block"]


class Coder(nn.Module):
    """Its methods read weights directly, and its blocks run in reverse."""

    def __init__(self):
        super().__init__()
        self.blocks, self.out = nn.ModuleList(stack()), nn.Linear(64, 64)
        self.shift = nn.Parameter(torch.randn(64))
        self.register_buffer("gain", torch.rand(64), persistent=False)

    def encode(self, x):
        for block in reversed(self.blocks):
            x = block(x)
        return x + self.shift

    def decode(self, x):
        return x @ self.out.weight.T * self.gain

    def forward(self, x):
        return self.decode(self.encode(x))


@torch.no_grad()
def test_other_entry_points_work_and_the_seen_order_drives_prefetch():
    model, x = Coder(), torch.randn(3, 64)
    plain = copy.deepcopy(model)
    prefetcher = hook_of(offloaded_dispatch(model, "cpu", "disk")).dispatch.prefetcher
    assert torch.equal(model.encode(x), plain.encode(x))
    before = prefetcher.hits
    model.encode(x)
    assert prefetcher.hits - before == 6
    assert torch.equal(model.decode(x), plain.decode(x)) and torch.equal(model(x), plain(x))
    assert is_offloaded(model)


@torch.no_grad()
def test_models_share_the_budgets_and_spare_room_keeps_blocks():
    models, x, block = {"a": stack(), "b": stack()}, torch.randn(3, 64), 65 * 64 * 4
    expected = models["b"](models["a"](x))
    offloaded_dispatch(models, "cpu", device_memory=5 * block, host_memory=8 * block)
    for _ in range(2):
        assert torch.equal(models["b"](models["a"](x)), expected)
    dispatch = hook_of(models["a"]).dispatch
    blocks = [*models["a"], *models["b"]]
    assert sum(not is_offloaded(each) for each in blocks) == 3
    assert sum(get_offloaded_device(each) == "disk" for each in blocks) == 6
    assert dispatch.peak_bytes <= 5 * block
    assert dispatch.weights.host.used_bytes == 6 * block


def test_what_cannot_work_is_refused_and_the_model_is_kept():
    model, x = stack(), torch.randn(3, 64)
    expected = model(x)
    offloaded_dispatch(model, "cpu")
    for options, message in (
        ({"device_memory": "1KB"}, "must load together"),
        ({"offload_device": "tape"}, "'cpu' or 'disk'"),
    ):
        with pytest.raises(InputError, match=message):
            offloaded_dispatch(model, "cpu", **options)
    assert torch.equal(model(x), expected)
    with pytest.raises(InputError, match="meta device"):
        offloaded_dispatch(stack().to("meta"), "cpu")


@tiers
def test_many_small_tensors_share_a_few_slabs(tier, tmp_path):
    model = nn.ParameterList(torch.randn(10) for _ in range(2000))
    weights = hook_of(offloaded_dispatch(model, "cpu", tier, offload_dir=tmp_path)).dispatch.weights
    assert len(weights.host.slabs) + len(weights.disk.slabs) == 1
    del weights
    remove_dispatch(model)
    gc.collect()
    assert not list(tmp_path.iterdir())


@tiers
@pytest.mark.parametrize("how", ["in place", "wrapped", "wrapped first"])
@torch.no_grad()
def test_a_block_class_compiles_once(tier, how):
    torch._dynamo.reset()
    model, inputs = build("untied")
    expected, counter = model(**inputs).logits, CompileCounter()
    if how != "wrapped first":
        offloaded_dispatch(model, "cpu", tier)
    for index, block in enumerate(model.model.layers):
        if how == "in place":
            block.compile(backend=counter)
        else:
            model.model.layers[index] = torch.compile(block, backend=counter)
    if how == "wrapped first":
        offloaded_dispatch(model, "cpu", tier)
    for _ in range(3):
        torch.testing.assert_close(model(**inputs, use_cache=False).logits, expected)
    assert counter.frame_count == 1 and counter.op_count > 20
    assert is_offloaded(model)


def test_a_forward_that_raises_leaves_nothing_onloaded():
    model = offloaded_dispatch(stack(), "cpu", "disk")
    with pytest.raises(RuntimeError):
        model(torch.randn(3, 5))
    assert is_offloaded(model)
