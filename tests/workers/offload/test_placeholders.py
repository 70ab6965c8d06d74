"""Any read of an offloaded weight gives its value or raises, and any write is kept or raises."""

import copy
import gc
import io
import pickle
import warnings

import numpy as np
import pytest
import torch
from safetensors.torch import load, save, save_file
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize, prune

from scripts.tiny import tiny_model
from workers import offload
from workers.offload.hooks import hook_of

X = torch.linspace(-1, 1, 24).view(4, 6)
IDS = torch.arange(3, 12)[None]


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(3))).eval()


@pytest.fixture(params=["cpu", "disk", "checkpoint"])
def dispatched(request, tmp_path):
    """Dispatches a copy of a plain module."""

    def dispatch(plain):
        if request.param != "checkpoint":
            return offload.offloaded_dispatch(copy.deepcopy(plain), "cpu", request.param)
        state = {name: each.clone() for name, each in plain.state_dict().items()}
        save_file(state, file := tmp_path / "weights.safetensors")
        empty = copy.deepcopy(plain).to("meta")
        return offload.offloaded_dispatch(empty, "cpu", "disk", checkpoint=file)

    return dispatch


def assert_same(ours, plain):
    state = offload.offloaded_state_dict(ours)
    torch.testing.assert_close(state, dict(plain.state_dict()), rtol=0, atol=0)


def saved_and_loaded(w):
    torch.save(w, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()))


def below_python(w):
    with torch._C.DisableTorchFunctionSubclass():
        return torch.mul(w, 2)


READS = {
    "product": lambda w: X @ w.T,
    "convolution": lambda w: functional.conv1d(X[None], w[:4, :4, None]),
    "rows": lambda w: w[2:5, ::2].sum(0),
    "listed rows": lambda w: w[[4, 0]],
    "listed mask": lambda w: w[[True, False] * 3],
    "mask": lambda w: w[w > 0],
    "diagonal": lambda w: w.data.diagonal().clone(),
    "bytes": lambda w: w.detach().view(torch.uint8)[3].clone(),
    "copying reshape": lambda w: w.T.reshape(-1),
    "iteration": lambda w: torch.stack([row for row in w]),  # noqa: C416
    "halves": lambda w: torch.cat(w.chunk(2)[::-1]),
    "item": lambda w: torch.tensor(w[1, 2].item()),
    "list": lambda w: torch.tensor(w.tolist()),
    "numpy": lambda w: torch.tensor(np.asarray(w.detach())),
    "cpu": lambda w: w.detach().cpu(),
    "type": lambda w: w.to(w.device, torch.float64),
    "like": lambda w: torch.ones_like(w) + w.new_zeros(6),
    "to it": lambda w: X.double().to(w) + X.double().type_as(w),
    "deep copy": copy.deepcopy,
    "pickle": lambda w: pickle.loads(pickle.dumps(w)),
    "torch.save": saved_and_loaded,
    "safetensors": lambda w: load(save({"w": w.data}))["w"],
    "torch.tensor": torch.tensor,
    "below Python": below_python,
    "into": lambda w: torch.empty(6, 6).copy_(w),
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_read_gives_the_value(dispatched, mode):
    ours = dispatched(plain := network())
    for name, read in READS.items():
        with mode():
            value = read(ours[1][0].weight)
            assert not value.is_meta and torch.equal(value, read(plain[1][0].weight)), name
    assert all(each.is_meta and each.device.type == "meta" for each in ours.parameters())
    assert_same(ours, plain)


def add_through_data(layer):
    layer.weight.data += 1


def set_some(layer):
    layer.weight[1:3, ::2] = 7
    layer.weight.data[[0, 5]] = X[:2]
    layer.weight[layer.weight < 0] = 0


def assign(layer):
    layer.weight.data = X.T @ X


def swap_and_restore(layer):
    old = layer.weight.data
    layer.weight.data = torch.zeros(6, 6)
    layer.bias.data = layer(X)[0] + old[0]
    layer.weight.data = old


def swap_and_transpose(layer):
    layer.weight.data = layer.weight.data.t()
    layer.weight.t_()[0].zero_()


def replace_by_a_function_of_the_old(layer):
    old = layer.weight
    layer.weight = nn.Parameter(torch.zeros(6, 6))
    layer(X)
    layer.weight.add_(old, alpha=2)


def step_an_optimizer(layer):
    with torch.inference_mode(False):
        torch._fused_sgd_(
            [layer.weight.data], [torch.ones(6, 6)], [], weight_decay=0, momentum=0, lr=0.5,
            dampening=0, nesterov=False, maximize=False, is_first_step=True,
        )  # fmt: skip


WRITES = {
    "in place": lambda layer: layer.weight.mul_(2).add_(1),
    "data": add_through_data,
    "items": set_some,
    "views": lambda layer: layer.weight.data.T[2:4].unsqueeze(0).neg_(),
    "row from row": lambda layer: layer.weight[0].copy_(layer.weight[4]),
    "every row": lambda layer: [row.fill_(at) for at, row in enumerate(layer.weight.data)],
    "unlisted view": lambda layer: torch.atleast_3d(layer.weight.data).zero_(),
    "out": lambda layer: torch.add(X[0], 1, out=layer.bias.data),
    "foreach": lambda layer: torch._foreach_mul_(list(layer.parameters()), 3),
    "fused": step_an_optimizer,
    "init": lambda layer: layer.reset_parameters(),
    "init that skips meta": lambda layer: nn.init.orthogonal_(layer.weight),
    "truncated init": lambda layer: nn.init.trunc_normal_(layer.bias),
    "vector": lambda layer: nn.utils.vector_to_parameters(torch.rand(42), layer.parameters()),
    "assign": assign,
    "restore": swap_and_restore,
    "transpose": swap_and_transpose,
    "replace": replace_by_a_function_of_the_old,
    "state": lambda layer: layer.state_dict()["weight"][2].fill_(3),
    "round trip": lambda layer: layer.bfloat16().float(),
    "wrapped again": lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight.data)),
}


@torch.no_grad()
def test_a_write_is_kept(dispatched):
    for name, write in WRITES.items():
        ours = dispatched(plain := network())
        for model in (ours, plain):
            model(X)
            torch.manual_seed(1)
            write(model[1][0])
        torch.testing.assert_close(ours(X), plain(X), msg=name)
        assert_same(ours, plain)
        assert all(each.is_meta for each in ours.parameters()), name


@torch.no_grad()
def test_what_cannot_be_kept_raises(dispatched):
    ours = dispatched(plain := network())
    weight = ours[0][0].weight
    valueless = torch.ones(6, 6, device=weight.device)
    for write in (
        lambda: weight.add_(valueless),
        lambda: valueless.copy_(weight),
        lambda: setattr(weight, "data", valueless),
    ):
        with pytest.raises(RuntimeError, match=r"0\.0\.weight .* get_execution_device"):
            write()
    with pytest.raises(RuntimeError, match="a view of the offloaded"):
        weight[0].data = X[0]
    with pytest.raises(ValueError, match="read-only"):
        weight.detach().numpy()[0] = 1
    assert_same(ours, plain)


@pytest.mark.parametrize("tier", ["cpu", "disk"])
@torch.no_grad()
def test_a_parameter_that_was_kept_still_stands_for_its_weight(tier):
    ours, plain = network(), network()
    early = ours[0][0].weight
    offload.offloaded_dispatch(ours, "cpu", tier)
    with offload.align_module_device(ours[1][0]):
        onloaded = ours[1][0].weight
    kept = [early, onloaded, ours[2][0].weight]
    for change in (
        lambda m: m,
        lambda m: offload.offloaded_dispatch(m, "cpu"),
        offload.remove_dispatch,
    ):
        change(ours)
        for weight, block in zip(kept, plain, strict=True):
            weight.data[0] += 1
            block[0].weight.data[0] += 1
            assert torch.equal(weight, block[0].weight)
        assert_same(ours, plain)
    early.data = X
    assert early.shape == ours[0][0].weight.shape == X.shape


@pytest.mark.parametrize("context", [offload.align_module_device, offload.disable_hf_hook])
@torch.no_grad()
def test_a_view_that_outlives_its_context_is_still_of_the_weight(dispatched, context):
    ours = dispatched(plain := network())
    with context(ours[1][0]):
        row = ours[1][0].weight.data[2]
    for _ in range(2):
        assert all(each.is_meta for each in ours.parameters())
        for each in (row, plain[1][0].weight[2], ours[1][0].weight, plain[1][0].weight):
            each.add_(1)
        assert torch.equal(ours(X), plain(X)) and torch.equal(row, plain[1][0].weight[2])
    row.neg_()
    plain[1][0].weight[2].neg_()
    del row
    ours[0](X)
    assert hook_of(ours[1][0]).weights["weight"].live is None
    assert_same(ours, plain)


@torch.no_grad()
def test_a_write_through_data_in_a_forward_is_kept(dispatched):
    ours = dispatched(plain := network())
    for model in (ours, plain):
        model[1][0].register_forward_hook(lambda layer, *_: add_through_data(layer))
        model(X)
    assert_same(ours, plain)


def test_a_deleted_weight_keeps_its_value_only_while_it_is_referred_to():
    model = offload.offloaded_dispatch(network(), "cpu", "disk")
    weights, old = hook_of(model).dispatch.weights, model[0][0].bias
    gc.disable()
    try:
        offload.delete_offload_parameter(model[0][0], "bias")
        assert torch.equal(old, network()[0][0].bias) and len(weights) == 6
        del old
        assert len(weights) == 5
    finally:
        gc.enable()


REPARAMETRIZATIONS = {
    "weight_norm": (nn.utils.weight_norm, nn.utils.remove_weight_norm),
    "spectral_norm": (nn.utils.spectral_norm, nn.utils.remove_spectral_norm),
    "new weight_norm": (parametrizations.weight_norm, None),
    "new spectral_norm": (parametrizations.spectral_norm, None),
    "prune": (
        lambda m: prune.l1_unstructured(m, "weight", 0.5),
        lambda m: prune.remove(m, "weight"),
    ),
}


@pytest.mark.parametrize("tier", ["cpu", "disk"])
@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("kind", REPARAMETRIZATIONS)
@torch.no_grad()
def test_a_reparametrized_model_runs_and_is_made_plain(kind, first, tier):
    add, remove = REPARAMETRIZATIONS[kind]
    remove = remove or (lambda layer: parametrize.remove_parametrizations(layer, "weight"))
    ours, plain = network(), network()
    if not first:
        offload.offloaded_dispatch(ours, "cpu", tier)
    for model in (ours, plain):
        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):
            for block in model:
                add(block[0])
    if first:
        offload.offloaded_dispatch(ours, "cpu", tier)
    for _ in range(2):
        assert torch.equal(ours(X), plain(X))
    assert_same(ours, plain)
    for model in (ours, plain):
        remove(model[1][0])
    assert torch.equal(ours(X), plain(X))
    offload.remove_dispatch(ours)
    assert {type(each) for each in ours.parameters()} == {nn.Parameter}
    assert_same(ours, plain)


@pytest.mark.parametrize("tier", ["cpu", "disk"])
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("size", [200, 300])
def test_token_embeddings_are_resized(tier, tied, size, tmp_path):
    ours, plain = (tiny_model("llama", layers=1, tie_word_embeddings=tied) for _ in range(2))
    offload.offloaded_dispatch(ours, "cpu", tier)
    for model in (ours, plain):
        torch.manual_seed(0)
        model.resize_token_embeddings(size)
    for _ in range(2):
        assert torch.equal(ours(IDS).logits, plain(IDS).logits)
        assert all(each.is_meta for each in ours.parameters())
    assert ours.device == torch.device("cpu")
    assert (ours.lm_head.weight is ours.model.embed_tokens.weight) == tied
    ours.save_pretrained(tmp_path)
    assert_same(type(plain).from_pretrained(tmp_path), plain)
    assert torch.equal(copy.deepcopy(offload.remove_dispatch(ours))(IDS).logits, plain(IDS).logits)


@torch.no_grad()
def test_a_model_changes_its_type_and_keeps_its_ties(dispatched):
    plain = network()
    ours = dispatched(plain)
    for model in (ours, plain):
        model[2][0].weight = model[0][0].weight
        model.to("cpu").to(torch.float64)
    assert torch.equal(ours(X.double()), plain(X.double()))
    assert ours[2][0].weight is ours[0][0].weight and ours[0][0].weight.is_meta


def test_gradients_reach_the_inputs(dispatched):
    ours = dispatched(plain := network())
    x = X.clone().requires_grad_()
    got, wanted = (torch.autograd.grad((m(x) @ m[0][0].weight).sum(), x) for m in (ours, plain))
    assert torch.equal(got[0], wanted[0])
