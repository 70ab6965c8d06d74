"""Offloaded parameters train as plain ones do, and keep what others have set on them."""

import copy
import functools
import gc

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import parametrizations

from scripts.tiny import tiny_model
from workers import offload

IDS = torch.randint(3, 200, (2, 9), generator=torch.Generator().manual_seed(0))
X = torch.linspace(-1, 1, 24).view(4, 6)
tiers = pytest.mark.parametrize("tier", ["cpu", "disk"])


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(4)))


def trainable(model):
    return [each for each in model.parameters() if each.requires_grad]


def train(model, loss, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(trainable(model), lr=0.1, momentum=0.9)
    for _ in range(2):
        for _ in range(2):  # gradients add up over micro-batches
            loss(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def assert_same(ours, plain):
    torch.testing.assert_close(offload.offloaded_state_dict(ours), dict(plain.state_dict()))


def language_loss(model):
    return model(input_ids=IDS, labels=IDS).loss


@tiers
@pytest.mark.parametrize("adapter_first", [True, False])
@pytest.mark.parametrize("checkpointing", [True, False])
def test_adapters_train(tier, adapter_first, checkpointing):
    def adapted(base):
        torch.manual_seed(0)
        return get_peft_model(base, LoraConfig(r=4, target_modules=["q_proj", "up_proj"]))

    plain, base = adapted(tiny_model("llama")), tiny_model("llama")
    if adapter_first:
        ours = offload.offloaded_dispatch(adapted(base), "cpu", tier)
    else:
        ours = adapted(offload.offloaded_dispatch(base, "cpu", tier))
    before = language_loss(ours)
    for model in (ours, plain):
        if checkpointing:
            model.gradient_checkpointing_enable()
        train(model.train(), language_loss)
    assert language_loss(ours) < before
    assert_same(ours, plain)
    assert all(each.is_meta for each in ours.parameters() if not each.requires_grad)


@pytest.mark.parametrize(
    ("family", "config"),
    [("llama", {"tie_word_embeddings": True})]
    + [("mixtral", {"experts": each}) for each in ("eager", "grouped_mm", "batched_mm")],
)
def test_a_whole_model_trains_with_its_ties_and_routed_experts(family, config):
    config = dict(config)
    experts = config.pop("experts", None)
    plain = tiny_model(family, layers=2, **config)
    if experts:
        plain.set_experts_implementation(experts)
    ours = offload.offloaded_dispatch(copy.deepcopy(plain), "cpu", "disk")
    for model in (ours, plain):
        train(model, language_loss)
    assert_same(ours, plain)
    assert all(each.is_meta for each in ours.parameters())


def penalized(model):
    """Reads weights outside their forwards: whole, by views, as copies and detached."""
    weight = model[1][0].weight
    direct = weight.norm() + (X @ weight.T)[:, 1].sum() + weight[2:4, ::2].square().sum()
    return model(X).square().mean() + direct + weight.cpu()[0, 0] + (weight.data * X[0]).sum()


@pytest.mark.parametrize("options", [{}, {"offload_device": "disk"}, {"device_memory": 1600}])
@pytest.mark.parametrize("optimizer_first", [True, False])
def test_any_use_of_a_weight_gives_its_gradient(options, optimizer_first):
    ours, plain = network(), network()
    if not optimizer_first:
        offload.offloaded_dispatch(ours, "cpu", **options)
    for model in (ours, plain):
        parametrizations.weight_norm(model[3][0])
    optimizers = {model: torch.optim.AdamW(model.parameters(), lr=0.01) for model in (ours, plain)}
    dispatch = functools.partial(offload.offloaded_dispatch, execution_device="cpu", **options)
    for change in (dispatch if optimizer_first else id, dispatch, offload.remove_dispatch):
        for model in (ours, plain):
            penalized(model).backward()  # this gradient lasts through the change
        change(ours)
        for model in (ours, plain):
            train(model, penalized, optimizers[model])
        assert_same(ours, plain)


def test_weights_in_a_checkpoint_train_through_a_second_dispatch(tmp_path):
    save_file((plain := network()).state_dict(), file := tmp_path / "weights.safetensors")
    ours = offload.offloaded_dispatch(network().to("meta"), "cpu", "disk", checkpoint=file)
    optimizers = {model: torch.optim.SGD(model.parameters(), lr=0.1) for model in (ours, plain)}
    offload.offloaded_dispatch(ours, "cpu", "disk")
    for model in (ours, plain):
        train(model, penalized, optimizers[model])
    assert_same(ours, plain)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        return None, grad.sum(0)


def with_a_hook(model):
    model[0][0].weight.register_hook(torch.zeros_like)
    model(X).sum().backward()


def with_a_fused_optimizer(model):
    train(model, penalized, torch.optim.AdamW(model.parameters(), fused=True))


def in_a_custom_function(model):
    train(model, lambda model: Scale.apply(X, model[0][0].bias).sum())


@pytest.mark.parametrize(
    "attempt",
    [
        with_a_hook,
        with_a_fused_optimizer,
        in_a_custom_function,
        lambda model: Scale.apply(X, model[0][0].weight[0]).sum().backward(),
        lambda model: model(X).sum().backward(inputs=trainable(model)),
        lambda model: torch.autograd.grad(model(X).sum(), trainable(model), allow_unused=True),
    ],
)
def test_what_cannot_train_offloaded_raises_and_works_onloaded(attempt):
    with pytest.raises(RuntimeError, match="offloaded"):
        attempt(offload.offloaded_dispatch(network(), "cpu"))
    model = offload.offloaded_dispatch(network(), "cpu")
    with offload.align_modules(model.modules()):
        attempt(model)


@tiers
def test_what_is_set_on_a_parameter_survives(tier):
    model, seen = network(), []
    early = model[0][0].weight
    early.tag = "before"
    early.register_hook(lambda _: seen.append("before"))
    offload.offloaded_dispatch(model, "cpu", tier)
    model[1][0].weight.tag = "offloaded"
    with offload.align_module_device(model[2][0]):
        model[2][0].weight.tag = "onloaded"
        model[2][0].weight.register_post_accumulate_grad_hook(lambda _: seen.append("onloaded"))
        kept = model[2][0].bias
    kept.requires_grad = False
    model[3].requires_grad_(False)
    model(X)
    offload.remove_dispatch(model)
    assert [block[0].weight.tag for block in model[:3]] == ["before", "offloaded", "onloaded"]
    assert [each.requires_grad for each in model.parameters()] == [True] * 5 + [False] * 3
    model(X).sum().backward()
    assert seen == ["onloaded", "before"]


class Coder(nn.Sequential):
    def encode(self, x):
        return self[0](x)


def doubled(inner, *args):
    return 2 * inner(*args)


@pytest.mark.parametrize("when", ["before", "after", "in a context"])
@torch.no_grad()
def test_wrapped_methods_and_hooks_survive(when, tmp_path):
    def wrap(model):
        for module in (model, model[1], model[2][0]):
            module.forward = functools.partial(doubled, module.forward)
        model.encode = functools.partial(doubled, model.encode)
        model[0].register_forward_hook(lambda module, args, output: output + 1)

    ours, plain = Coder(*network()), Coder(*network())
    wrap(plain)
    if when == "before":
        wrap(ours)
    offload.offloaded_dispatch(ours, "cpu", "disk", offload_dir=tmp_path)
    if when == "after":
        wrap(ours)
    if when == "in a context":
        with offload.disable_hf_hook(ours):
            wrap(ours)
    with offload.disable_hf_hook(ours):
        assert torch.equal(ours(X), plain(X)) and torch.equal(ours.encode(X), plain.encode(X))
    again = functools.partial(offload.offloaded_dispatch, execution_device="cpu")
    for change in (id, again, offload.remove_dispatch):
        change(ours)
        assert torch.equal(ours(X), plain(X)) and torch.equal(ours.encode(X), plain.encode(X))
    assert torch.equal(copy.deepcopy(ours)(X), plain(X))
    gc.collect()
    assert not list(tmp_path.iterdir())


class Negating(ModelHook):
    def post_forward(self, module, output):
        return -output


@torch.no_grad()
def test_a_users_accelerate_hook_survives():
    model = network()
    add_hook_to_module(model[1], Negating())
    expected = model(X)
    assert torch.equal(offload.offloaded_dispatch(model, "cpu")(X), expected)
    assert torch.equal(offload.remove_dispatch(model)(X), expected)


def convolutions():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Conv2d(4, 4, size) for size in (1, 3, 3)))


def strides(model):
    return [each.stride() for each in model.parameters()]


@pytest.mark.parametrize("place", ["cpu", "disk", "checkpoint", "device"])
@pytest.mark.parametrize("when", ["before", "after", "by layer", "in a context"])
@torch.no_grad()
def test_the_memory_format_survives(place, when, tmp_path):
    ours, plain, x = convolutions(), convolutions(), torch.randn(2, 4, 8, 8)
    options = {"cpu": {}, "disk": {"offload_device": "disk"}, "device": {"device_memory": "1MB"}}
    options["checkpoint"] = {"checkpoint": tmp_path / "weights.safetensors"}
    save_file(plain.state_dict(), tmp_path / "weights.safetensors")
    plain.to(memory_format=torch.channels_last)
    if when == "before":
        ours.to(memory_format=torch.channels_last)
    offload.offloaded_dispatch(
        ours.to("meta" if place == "checkpoint" else "cpu"), "cpu", **options[place]
    )
    for each in {"after": [ours], "by layer": ours}.get(when, []):
        each.to(memory_format=torch.channels_last)
    if when == "in a context":
        with offload.disable_hf_hook(ours):
            ours.to(memory_format=torch.channels_last)
    for model in (ours, plain):
        model[1].weight[1:3, 2].mul_(3)
        model[2].weight.data.view(torch.int32)[0, 1] = 0
        model.load_state_dict(
            {key: 2 * each.contiguous() for key, each in model.state_dict().items()}
        )
        model.double().float()
    for change in (id, offload.remove_dispatch):
        change(ours)
        assert strides(ours) == strides(plain)
        assert ours[0](x).stride() == plain[0](x).stride() and torch.equal(ours(x), plain(x))
    offload.offloaded_dispatch(ours, "cpu").to(memory_format=torch.contiguous_format)
    assert strides(ours) == strides(convolutions())


@tiers
@torch.no_grad()
def test_a_transposed_weight_keeps_its_strides_and_its_views_their_values(tier):
    ours, plain = network(), network()
    for model in (ours, plain):
        model[0][0].weight.data = model[0][0].weight.data.T
    offload.offloaded_dispatch(ours, "cpu", tier)
    for model in (ours, plain):
        model[0][0].weight[1].neg_()
        row = model[1][0].weight[2]
        with offload.align_module_device(model[1][0]):
            model[1][0].weight.data = model[1][0].weight.data.T.contiguous().T
        model[2][0].bias.copy_(row)
    assert_same(ours, plain)
    assert strides(ours) == strides(plain)
