import copy
from contextlib import ExitStack

import accelerate
import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch import nn

from workers import offload

CONTEXTS = {
    "align": offload.align_module_device,
    "unhooked": offload.disable_hf_hook,
    "kept": lambda module: offload.disable_offloading(),
}


class Layer(nn.Module):
    """Every parameter and child that it has takes part in its output."""

    def __init__(self):
        super().__init__()
        self.a = nn.Parameter(torch.randn(4))

    def forward(self, x):
        for name in sorted(self._parameters):
            x = torch.sin(x + getattr(self, name))
        for name in sorted(self._modules):
            x = getattr(self, name)(x)
        return x


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.blocks = Layer(), nn.ModuleList([Layer(), Layer()])
        self.blocks[0].inner = Layer()
        self.blocks[1].tied = self.first.a

    @property
    def places(self):
        return [self.first, *self.blocks, self.blocks[0].inner]

    def forward(self, x):
        return self.blocks[1](self.blocks[0](self.first(x)))


places, names = st.integers(0, 3), st.sampled_from(["a", "b", "tied"])
values = st.integers(0, 99).map(lambda n: torch.arange(4.0) * 0.1 + n)


class Twins(RuleBasedStateMachine):
    """A dispatched network, beside a plain one that is changed by torch's own calls."""

    tier = "cpu"

    @initialize()
    def build(self):
        torch.manual_seed(0)
        self.plain = Network()
        self.ours = offload.offloaded_dispatch(copy.deepcopy(self.plain), "cpu", self.tier)
        self.open = []

    def pair(self, at):
        return self.ours.places[at], self.plain.places[at]

    @rule(at=places, name=names, value=values, tier=st.sampled_from([None, "cpu", "disk"]))
    def register(self, at, name, value, tier):
        ours, plain = self.pair(at)
        offload.register_offload_parameter(ours, name, nn.Parameter(value.clone()), tier)
        plain.register_parameter(name, nn.Parameter(value.clone()))

    @rule(at=places, name=names, other=places)
    def tie(self, at, name, other):
        (ours, plain), (our_source, source) = self.pair(at), self.pair(other)
        if "a" in source._parameters:
            offload.register_offload_parameter(ours, name, our_source.a)
            plain.register_parameter(name, source.a)

    @rule(at=places, name=names, value=values)
    def update(self, at, name, value):
        ours, plain = self.pair(at)
        if name in plain._parameters:
            offload.update_offload_parameter(ours, name, value)
            getattr(plain, name).data.copy_(value)

    @rule(at=places, name=names)
    def delete(self, at, name):
        ours, plain = self.pair(at)
        if name in plain._parameters:
            offload.delete_offload_parameter(ours, name)
            delattr(plain, name)

    @rule(at=places)
    def add_or_delete_a_module(self, at):
        ours, plain = self.pair(at)
        if "extra" in plain._modules:
            offload.delete_offload_module(ours, "extra")
            del plain.extra
        else:
            plain.extra = Layer()
            offload.register_offload_module(ours, "extra", copy.deepcopy(plain.extra))

    @rule(at=places, name=names, kind=st.sampled_from(["align", "unhooked"]))
    def change_in_place(self, at, name, kind):
        ours, plain = self.pair(at)
        if name in plain._parameters:
            with CONTEXTS[kind](ours):
                getattr(ours, name).data.add_(1)
            getattr(plain, name).data.add_(1)

    @rule(at=places, kind=st.sampled_from(sorted(CONTEXTS)))
    def enter(self, at, kind):
        self.open.append(ExitStack())
        self.open[-1].enter_context(CONTEXTS[kind](self.ours.places[at]))

    @precondition(lambda self: self.open)
    @rule(raising=st.booleans())
    def leave(self, raising):
        error = KeyError() if raising else None
        assert not self.open.pop().__exit__(error and KeyError, error, None)

    @precondition(lambda self: not self.open)
    @rule(tier=st.sampled_from(["cpu", "disk"]))
    def dispatch_again(self, tier):
        offload.offloaded_dispatch(self.ours, "cpu", tier)

    @rule()
    def forward(self):
        assert torch.equal(self.ours(torch.ones(4)), self.plain(torch.ones(4)))

    @invariant()
    def states_agree(self):
        state = offload.offloaded_state_dict(self.ours)
        torch.testing.assert_close(state, dict(self.plain.state_dict()), rtol=0, atol=0)
        assert len(list(self.ours.parameters())) == len(list(self.plain.parameters()))
        assert self.open or all(parameter.is_meta for parameter in self.ours.parameters())

    def teardown(self):
        while self.open:
            self.open.pop().close()
        offload.remove_dispatch(self.ours)
        torch.testing.assert_close(self.ours.state_dict(), self.plain.state_dict(), rtol=0, atol=0)


class TwinsOnDisk(Twins):
    tier = "disk"


TestOnHost, TestOnDisk = Twins.TestCase, TwinsOnDisk.TestCase
TestOnHost.settings = TestOnDisk.settings = settings(
    max_examples=150,
    stateful_step_count=30,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],  # shrinking a failure takes many minutes
    report_multiple_bugs=False,
)


@pytest.fixture(params=["plain", "cpu", "disk", "accelerate"])
def kind(request):
    return request.param


@pytest.fixture
def layer(kind):
    linear = nn.Linear(4, 4)
    if kind == "accelerate":
        return accelerate.cpu_offload(nn.Sequential(linear), torch.device("cpu"))[0]
    return linear if kind == "plain" else offload.offloaded_dispatch(linear, "cpu", kind)


def test_it_says_where_a_module_is(layer, kind):
    assert offload.has_offloaded_params(layer) == (kind != "plain")
    assert offload.is_module_offloaded(layer) == (kind != "plain")
    assert offload.get_execution_device(layer) == torch.device("cpu")
    assert str(offload.get_offloaded_device(layer)) == ("disk" if kind == "disk" else "cpu")


def test_updates_reach_the_forward(layer):
    offload.update_offload_parameter(layer, "weight", torch.eye(4, dtype=torch.float64))
    offload.update_parameter_data(layer, torch.ones(4), "bias")
    offload.register_offload_parameter(layer, "scale", nn.Parameter(torch.full((2,), 3.0)))
    assert torch.equal(layer(torch.ones(4)), torch.full((4,), 2.0))
    assert offload.offloaded_state_dict(layer)["scale"].tolist() == [3, 3]
    offload.delete_offload_parameter(layer, "scale")
    assert list(offload.offloaded_state_dict(layer)) == ["weight", "bias"]


@pytest.mark.parametrize("context", CONTEXTS)
def test_a_context_keeps_changes_and_restores_its_state_when_the_body_raises(layer, kind, context):
    with pytest.raises(KeyError), CONTEXTS[context](layer):
        layer(torch.ones(4))
        layer.bias.data.fill_(7)
        raise KeyError
    assert layer.bias.is_meta == (kind != "plain")
    assert layer(torch.zeros(4)).tolist() == [7] * 4


def test_an_update_that_would_be_lost_or_wrong_is_refused(layer):
    before = offload.offloaded_state_dict(layer)
    with pytest.raises(ValueError, match="shape"):
        offload.update_offload_parameter(layer, "weight", torch.ones(4))
    with pytest.raises(ValueError, match="meta"):
        offload.update_offload_parameter(layer, "bias", torch.ones(4, device="meta"))
    with pytest.raises(AttributeError, match="wieght"):
        offload.update_offload_parameter(layer, "wieght", torch.ones(4))
    torch.testing.assert_close(offload.offloaded_state_dict(layer), before)


def test_a_weights_map_can_be_written_directly(layer, kind):
    weights = {} if kind == "plain" else layer._hf_hook.weights_map
    offload.offload_to_weights_map(weights, "bias", torch.ones(4), "cpu")
    assert weights["bias"].tolist() == [1] * 4
    offload.delete_from_weights_map(weights, "bias")
    with pytest.raises(KeyError):
        weights["bias"]


def test_load_state_dict_reaches_the_offloaded_weights():
    model, other = offload.offloaded_dispatch(Network(), "cpu", "disk"), Network()
    model.load_state_dict(other.state_dict())
    assert torch.equal(model(torch.ones(4)), other(torch.ones(4)))
