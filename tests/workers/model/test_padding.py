"""Padded rows: which models need their mask, and which rows of a layer's input are real."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F
from torch.profiler import profile
from transformers import masking_utils

from orchestrator.data.samples import micro_batches
from scripts.readback import decode, distance
from scripts.tiny import tiny_model, token_rows
from workers.compress.gptq import Drift
from workers.model.replay import Replay, is_by_token, real_tokens
from workers.model.twin import observe

CAUSAL = [
    "llama",
    "mistral",
    "gemma3_text",
    "opt",
    "bloom",
    "mamba",
    "mamba2",
    "deepseek_v3",
    "doge",
]


def padded():
    """Longer than the twin's rows and the tiny windows, and with the pad token in real text."""
    ids = torch.tensor(token_rows([40] * 3))
    ids[:, 5] = 1
    mask = torch.arange(40) < torch.tensor([[40], [33], [9]])
    return {"input_ids": ids, "attention_mask": mask.long()}


@torch.no_grad()
def replayed(model, traits, inputs, omits_mask):
    replay = Replay(model, traits.blocks, torch.device("cpu"))
    replay.omits_mask = omits_mask
    activations = traits.activations_of(inputs)
    for block in replay.blocks:
        call = replay.call(activations)
        activations = replay.advance(activations, call, block(*call.args, **call.kwargs))
    assert torch.equal(activations.padding_mask, inputs["attention_mask"].bool())
    return replay.finish(activations).logits[activations.padding_mask]


@pytest.mark.parametrize(
    ("family", "settings", "needs_mask"),
    [
        *((family, {}, False) for family in CAUSAL),
        ("bert", {"is_decoder": False}, True),
    ],
)
def test_the_twin_knows_whether_the_mask_matters(family, settings, needs_mask):
    traits = observe(tiny_model(family, **settings))
    model = tiny_model(family, **settings)
    bare, masked = (replayed(model, traits, padded(), omits) for omits in (True, False))
    assert traits.needs_mask == needs_mask == (not distance(bare, masked) < 1e-4)


def test_a_model_that_would_mask_its_pad_token_needs_the_mask():
    def by_default(_, args, kwargs):
        if kwargs["attention_mask"] is None:
            kwargs["attention_mask"] = kwargs["input_ids"] != 1
        return args, kwargs

    model = tiny_model("llama", layers=2, pad_token_id=1)
    model.model.register_forward_pre_hook(by_default, with_kwargs=True)
    assert observe(model).needs_mask


@pytest.fixture
def masks(monkeypatch):
    """Whether each call of attention had a mask."""
    seen = []
    attend = F.scaled_dot_product_attention

    def noting(*args, attn_mask=None, **kwargs):
        seen.append(attn_mask is not None)
        return attend(*args, attn_mask=attn_mask, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", noting)
    return seen


@pytest.mark.parametrize("family", ["llama", "opt", "deepseek_v3"])
def test_attention_then_gets_no_mask(masks, family):
    traits = observe(model := tiny_model(family, layers=2))
    masks.clear()
    replayed(model, traits, padded(), omits_mask=False)
    replayed(model, traits, padded(), omits_mask=True)
    assert masks == [True, True, False, False]


def test_inputs_beyond_text_keep_their_mask(masks):
    traits = observe(model := tiny_model("llama", layers=2))
    masks.clear()
    replayed(model, traits, padded() | {"position_ids": torch.arange(40)[None]}, omits_mask=True)
    assert masks == [True, True]


@pytest.mark.parametrize(("batch", "length"), [(2, 5), (1, 5), (3, 3), (3, 1), (1, 1)])
def test_unit_dimensions_change_no_row(batch, length):
    x = torch.randn(batch, length, 4)
    mask = torch.ones(batch, length, dtype=torch.bool)
    mask[-1, 1:] = False
    flat = x.flatten(0, 1)
    for each in (x, x[None], x[:, None], x[:, :, None], x[None, :, None], flat, flat[None]):
        assert is_by_token(each, batch, length)
        assert torch.equal(real_tokens(each, mask), x[mask])
    heads = x.view(batch, 1, length, 2, 2)
    assert torch.equal(real_tokens(heads, mask), x[mask].view(-1, 2))


@pytest.mark.parametrize("shape", [(5, 2, 4), (2, 3, 5, 4), (2, 1, 4, 5), (7, 4), (2, 5)])
def test_other_layouts_are_not_taken_for_tokens(shape):
    assert not is_by_token(torch.ones(shape), 2, 5)
    with pytest.raises(ValueError, match="not laid out"):
        real_tokens(torch.ones(shape), torch.ones(2, 5, dtype=torch.bool))


def test_latent_attention_is_corrected_and_its_padding_counts_for_nothing(
    run, tiny, rows, monkeypatch
):
    source = tiny("deepseek_v3", layers=2, kv_lora_rank=96)  # no other input is that wide
    corrected = []
    pads = []
    gradient = Drift.gradient

    def noting_gradient(drift, weight, *args):
        corrected.append(weight.shape[1] if drift.total.any() else None)
        return gradient(drift, weight, *args)

    def batches(filler, samples, tokens, pad, placed=False):
        made = micro_batches(samples, tokens, pad, placed)
        if not pad:  # asked only to look for an earlier run's snapshots
            return made
        pads.append(pad)
        for each in made:
            each["input_ids"].masked_fill_(each["attention_mask"] == 0, filler)
        assert not all(each["attention_mask"].all() for each in made)
        return made

    monkeypatch.setattr(Drift, "gradient", noting_gradient)
    weights = []
    for filler in (5, 77):
        monkeypatch.setattr("orchestrator.run.choices.micro_batches", partial(batches, filler))
        out, report = run(source, schedule="sequential", workers=1)
        weights.append(decode(out))
    counts = [m["tokens"] for m in report["modules"] if m["name"].endswith("kv_b_proj")]
    assert counts == [sum(map(len, rows))] * 2
    assert pads and all(pads) and 96 in corrected
    torch.testing.assert_close(*weights)


def test_a_replay_without_the_mask_reads_no_value_back_from_the_device():
    model = tiny_model("llama", layers=2)
    traits = observe(tiny_model("llama", layers=2))
    replay = Replay(model, traits.blocks, torch.device("cpu"))
    replay.omits_mask = True

    def reads(call):
        with torch.no_grad(), profile() as seen:
            call()
        return sum(each.name == "aten::_local_scalar_dense" for each in seen.events())

    assert reads(lambda: replay.call(traits.activations_of(padded()))) == 0
    # Outside a replay, transformers still finds packed sequences.
    positions = torch.tensor([[0, 1, 0, 1]])
    assert masking_utils.find_packed_sequence_indices(positions).tolist() == [[0, 0, 1, 1]]
    assert reads(lambda: model(padded()["input_ids"], use_cache=False)) > 0
