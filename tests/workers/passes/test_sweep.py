"""The sweep's results, against one backward through the whole model as transformers runs it."""

import json
import shutil
from collections import defaultdict

import pytest
import torch
from transformers import AutoModelForCausalLM

from orchestrator.run.saved_state import SavedState
from scripts.tiny import save_tiny
from workers.compress.grids import IntGrid
from workers.compress.hessian import Hessian
from workers.compress.rounding import round_to_nearest
from workers.passes.sweep import SweepPass, spans_of
from workers.runtime.device import Budget

SEED = 5


def whole_backward(folder, rows, counted=None):
    """By module: the gradient at its output and its input, with a row for each token.

    For a module of experts, its output stands for the input.
    """
    model = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    draws = torch.rand(sum(map(len, rows)), generator=torch.Generator().manual_seed(SEED))
    seen = defaultdict(list)

    def keep(name):
        def hook(_, args, output):
            output.retain_grad()
            seen[name].append((output, output if name.endswith(".experts") else args[0]))
            return output.clone()

        return hook

    for name, module in model.named_modules():
        if ".layers." in name and (type(module) is torch.nn.Linear or name.endswith(".experts")):
            module.register_forward_hook(keep(name))
    for at, (row, own) in enumerate(zip(rows, draws.split(list(map(len, rows))), strict=True)):
        logits = model(torch.tensor([row]), use_cache=False).logits[0]
        labels = (logits.softmax(-1).cumsum(-1) <= own[:, None]).sum(-1)
        losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
        (losses if counted is None else losses[counted[at]]).sum().backward()
    gradients = {
        name: torch.cat([y.grad.flatten(0, -2) for y, _ in pairs])
        for name, pairs in seen.items()
        if pairs[0][0].grad is not None
    }
    inputs = {name: torch.cat([x.flatten(0, -2) for _, x in seen[name]]) for name in gradients}
    return model, gradients, inputs


@pytest.fixture
def swept(run, monkeypatch):
    """`swept(model, **options)` gives the saved token weights and whole tiles, by module."""
    monkeypatch.setattr(SavedState, "release_guidance", lambda *_: None)

    def call(model, **options):
        out, report = run(model, guided=True, seed=SEED, max_blocks=1, **options)
        folder = out.with_name(f"{out.name}.partial") / ".shardline/guidance"
        weights = {}
        tiles = defaultdict(list)
        for block in json.loads((folder / "index.json").read_text())["guidance"].values():
            data = torch.frombuffer(
                bytearray((folder / block["file"]).read_bytes()), dtype=torch.float32
            )

            def part(stored, data=data):
                return data[stored["offset"] // 4 :][: stored["nbytes"] // 4]

            weights |= {name: part(each) for name, each in block["token_weights"].items()}
            for name, stored in block["tiles"].items():
                for each in stored:
                    total = Hessian(each["rows"], torch.device("cpu"))
                    total.packed.copy_(part(each["triangle"]))
                    tiles[name].append(total.matrix())
        return weights, tiles, report

    return call


def assert_matches(weights, tiles, gradients, inputs, counted=None):
    assert tiles
    for name, found in tiles.items():
        g = gradients[name] if counted is None else gradients[name][counted]
        wanted = g.T @ (g / g.norm(dim=1, keepdim=True).clamp(min=1e-30))
        inside = torch.block_diag(*map(torch.ones_like, found))
        assert (torch.block_diag(*found) - wanted * inside).norm() < 2e-3 * wanted.norm(), name
    for name, found in weights.items():
        if name.endswith(".experts"):
            squares = gradients[name].square().sum(1)
        else:
            sharers = [other for other in tiles if torch.equal(inputs[other], inputs[name])]
            squares = sum(gradients[other].square().sum(1) for other in sharers)
        squares = squares if counted is None else squares * counted
        wanted = (squares / squares[squares > 0].median() + 0.05) ** 0.5 * (squares > 0)
        sizes = inputs[name].detach().square().sum(1)
        wanted = wanted.minimum(128 * (wanted * sizes)[squares > 0].median() / sizes) ** 0.5
        reached = squares > 1e-9 * squares.median()  # the first token's query is only noise
        torch.testing.assert_close(found[reached], wanted[reached], rtol=5e-3, atol=0, msg=name)
        assert counted is None or not found[~counted].any()


# Gemma 4 carries its shared keys and values between blocks, and Mixtral's routers have gradients.
@pytest.mark.parametrize("family", ["llama", "mixtral", "deepseek_v3", "gemma4_text"])
def test_a_sweep_finds_what_a_whole_backward_does(swept, tiny, rows, family, tmp_path):
    sharing = {
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    }
    model = save_tiny(family, tmp_path / "model", **sharing) if "gemma" in family else tiny(family)
    weights, tiles, _ = swept(model, batch_tokens=128, guided_tile=32, group_size=16)
    _, gradients, inputs = whole_backward(model, rows)
    assert_matches(weights, tiles, gradients, inputs)
    assert any(name.endswith(".experts") for name in weights) == (
        family in ("mixtral", "deepseek_v3")
    )


def test_experts_that_do_not_fit_give_the_same_and_load_as_often_for_any_micro_batch(
    swept, tiny, rows, monkeypatch
):
    monkeypatch.setattr(Budget, "device_weights", property(lambda _: 120_000))
    monkeypatch.setattr(Budget, "experts_at_once", lambda *_: 1)
    model = tiny("mixtral")
    _, gradients, inputs = whole_backward(model, rows)
    read = []
    for tokens in (64, 512):
        weights, tiles, report = swept(model, batch_tokens=tokens)
        assert_matches(weights, tiles, gradients, inputs)
        read.append(report["workers"][0]["source_bytes"]["local"])
    assert read[0] < 1.2 * read[1]


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_token_with_massive_activations_is_held_back(swept, tiny, rows, family, tmp_path):
    """Only that token has the first channel, which the first block's MLP then makes large."""
    model = AutoModelForCausalLM.from_pretrained(tiny(family)).requires_grad_(False)
    embedding = model.model.embed_tokens.weight
    embedding[:, 0] = 0
    embedding[rows[0][0], 0] = 0.1
    block = model.model.layers[0]
    block.self_attn.o_proj.weight[0] = 0
    block.post_attention_layernorm.weight[0] = 1000
    folder = shutil.copytree(tiny(family), tmp_path / "model")
    model.save_pretrained(folder)
    weights, tiles, _ = swept(folder)
    _, gradients, inputs = whole_backward(folder, rows)
    assert_matches(weights, tiles, gradients, inputs)
    name = "model.layers.0.mlp." + ("experts" if family == "mixtral" else "down_proj")
    assert weights[name][0] < 0.1 * weights[name].median()


def test_masked_tokens_are_left_out(swept, tiny, rows):
    counted = [torch.arange(len(row)) >= len(row) // 2 for row in rows]
    pairs = zip(rows, counted, strict=True)
    data = [{"input_ids": row, "assistant_masks": mask.int().tolist()} for row, mask in pairs]
    weights, tiles, _ = swept(tiny(), data=data, samples=len(rows), assistant_only=True)
    _, gradients, inputs = whole_backward(tiny(), rows, counted)
    assert_matches(weights, tiles, gradients, inputs, torch.cat(counted))


@pytest.mark.parametrize("options", [{"segments": 2}, {"schedule": "pipeline"}])
def test_two_owners_find_the_same(cluster, swept, tiny, rows, options):
    weights, tiles, report = swept(tiny("mixtral"), workers=2, batch_tokens=128, **options)
    _, gradients, inputs = whole_backward(tiny("mixtral"), rows)
    assert_matches(weights, tiles, gradients, inputs)
    assert all(worker["seconds"]["backward"] > 0 for worker in report["workers"])


def test_spans_cover_the_blocks_and_hold_few_inputs():
    for count in range(1, 130):
        spans = spans_of(range(3, 3 + count))
        assert [block for span in spans for block in span] == list(range(3, 3 + count))
        assert max(at + len(span) for at, span in enumerate(spans)) <= (2 * count) ** 0.5 + 1


def test_eight_times_the_blocks_hold_under_three_times_the_activations(run, tiny, monkeypatch):
    peaks = []

    def finish(self):
        peaks.append(self._runner.store.peak_bytes.total())
        raise KeyboardInterrupt

    monkeypatch.setattr(SweepPass, "finish", finish)
    for blocks in (8, 64):
        with pytest.raises(KeyboardInterrupt):
            run(tiny(num_hidden_layers=blocks), guided=True, batch_tokens=256, host_memory="512KiB")
    assert peaks[0] < peaks[1] <= 3 * peaks[0]


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_layers_predicted_kl_is_near_what_rounding_it_alone_costs(run, tiny, rows, family):
    """In the last block, where no token's error reaches another token."""
    _, report = run(tiny(family), data=rows[:1] * 16, samples=16, target_bits=5, method="rtn")
    model = AutoModelForCausalLM.from_pretrained(tiny(family)).requires_grad_(False)
    ids = torch.tensor(rows[:1])
    wanted = model(ids).logits.log_softmax(-1)
    grid = IntGrid(bits=4, group_size=32)
    layer = "model.layers.3.mlp.experts" if family == "mixtral" else "model.layers.3.mlp.down_proj"
    for weight in model.get_submodule(layer).parameters():
        rounded = round_to_nearest(weight.flatten(0, -2), grid, torch.float32)
        weight.copy_(rounded.quantized.dense().view_as(weight))
    kl = (wanted.exp() * (wanted - model(ids).logits.log_softmax(-1))).sum(-1).mean()
    assert report["precisions"][layer]["kl"] == pytest.approx(float(kl), rel=0.3)
