"""Every way to run an export rounds its activations as compressed-tensors' own modules do."""

import json
import re
import shutil

import pytest
import torch
from compressed_tensors.quantization import (
    QuantizationScheme,
    QuantizationStatus,
    initialize_module_for_quantization,
)
from safetensors.torch import save_file
from torch import nn

from orchestrator import InputError, ShardedModel, evaluate
from scripts.readback import distance, group_of, in_source_layout, load, read_tensors
from scripts.tiny import token_rows
from workers import load_offloaded

ROWS = token_rows([24] * 3, seed=5)
IDS = torch.tensor(ROWS)
PER_TOKEN = {"num_bits": 4, "type": "int", "strategy": "token", "dynamic": True}


def config_of(export):
    return json.loads((export / "config.json").read_text())


def edit_groups(export, **settings):
    config = config_of(export)
    for group in config["quantization_config"]["config_groups"].values():
        group.update(settings)
    (export / "config.json").write_text(json.dumps(config))


def quantized(linear, stem, export, stored):
    """Have compressed-tensors round around a Linear layer whose weight is already decoded."""
    if f"{stem}.weight_scale" in stored:
        group = group_of(stem, config_of(export)["quantization_config"])
        sides = {side: group[side] for side in ("input_activations", "output_activations")}
        scheme = QuantizationScheme(targets=["Linear"], **sides)
        initialize_module_for_quantization(linear, scheme, force_zero_point=False)
        linear.quantization_status = QuantizationStatus.FROZEN
        for name, parameter in linear.named_parameters():
            if name.startswith(("input_", "output_")):
                parameter.data = stored[f"{stem}.{name}"].to(parameter.dtype)
    return linear


class LinearExperts(nn.Module):
    """Every expert runs on every token, as three Linear layers."""

    def __init__(self, fused, prefix, export, stored):
        super().__init__()

        def linear(at, names, weight):
            layer = nn.Linear(*weight.shape[::-1], bias=False)
            layer.weight.data = weight.data
            pattern = re.compile(rf"({prefix}\..*experts\.{at}\.({names}))\.weight_scale")
            (stem,) = [found[1] for found in map(pattern.fullmatch, stored) if found]
            return quantized(layer, stem, export, stored)

        names = ("gate_proj|w1", "up_proj|w3", "down_proj|w2")
        self.experts = [
            [linear(at, *each) for each in zip(names, (*up.chunk(2), down), strict=True)]
            for at, (up, down) in enumerate(zip(fused.gate_up_proj, fused.down_proj, strict=True))
        ]

    def forward(self, x, index, weights):
        return sum(
            down(nn.functional.silu(gate(x[None])) * up(x[None]))[0]
            * (weights * (index == at)).sum(1, keepdim=True)
            for at, (gate, up, down) in enumerate(self.experts)
        )


@torch.no_grad()
def reference_logits(source, export, folder):
    """The logits with the export's weights alone, and with its activations rounded too."""
    shutil.copytree(source, folder)
    save_file(in_source_layout(export, source), folder / "model.safetensors", {"format": "pt"})
    model = load(folder)
    unrounded = model(IDS).logits
    stored = read_tensors(export)
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear):
            quantized(module, name, export, stored)
        elif name.endswith(".experts"):
            prefix = ".".join(name.split(".")[:3])
            model.set_submodule(name, LinearExperts(module, prefix, export, stored))
    return unrounded, model(IDS).logits


def check_every_reader(source, export, folder):
    unrounded, wanted = reference_logits(source, export, folder)
    effect = distance(unrounded, wanted)
    assert effect > 1e-4
    with torch.no_grad():
        original = load(source)(IDS).logits
        assert distance(load_offloaded(export, "cpu")(IDS).logits, wanted) < effect / 10
    p, q = (each[:, :-1].log_softmax(-1) for each in (original, wanted))
    kl = float((p.exp() * (p - q)).sum(-1).mean())
    for budget in ({}, {"device_memory": "200KB"}):  # with the second, experts are streamed
        figures = evaluate(source, export, ROWS, threads=1, quiet=True, batch_tokens=24, **budget)
        assert figures["kl"] == pytest.approx(kl, rel=0.01)
        with ShardedModel.from_pretrained(export, threads=1, **budget) as sharded:
            assert distance(sharded(IDS, batch_tokens=24).logits, wanted) < effect / 10


def experts_in(scheme):
    groups = [{"targets": ["RoutedExperts"], "scheme": scheme}]
    return {"scheme": "none", "method": "rtn", "groups": groups}


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        *(("mixtral", each) for each in ("MXFP4", "NVFP4", "FP8", "FP8_DYNAMIC", "W8A8", "MXFP8")),
        ("qwen3_moe", "NVFP4"),
        ("granitemoe", "FP8"),
    ],
)
def test_the_inputs_of_routed_experts_are_rounded(run, tiny, tmp_path, family, scheme):
    source = tiny(family, layers=2, dtype=torch.float32)
    export, _ = run(source, recipe=experts_in(scheme), group_size=None)
    check_every_reader(source, export, tmp_path / "decoded")


def test_outputs_are_rounded_in_experts_and_linear_layers(run, tiny, tmp_path):
    source = tiny("mixtral", layers=1, dtype=torch.float32)
    export, _ = run(source, method="rtn")
    edit_groups(export, output_activations=PER_TOKEN)
    check_every_reader(source, export, tmp_path / "decoded")


def test_the_input_of_the_head_is_rounded(run, tiny, tmp_path):
    source = tiny(layers=1, dtype=torch.float32)
    groups = [{"targets": ["lm_head"], "scheme": "FP8_DYNAMIC"}]
    recipe = {"scheme": "none", "method": "rtn", "groups": groups}
    export, _ = run(source, recipe=recipe, group_size=None)
    check_every_reader(source, export, tmp_path / "decoded")


@torch.no_grad()
def test_the_cache_is_rounded_in_a_forward_and_in_generating(run, tiny):
    export, _ = run(tiny(layers=2, dtype=torch.float32), method="rtn", kv_cache="fp8")
    options = {"max_new_tokens": 4, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}

    def logits_of(model):
        steps = torch.stack(model.generate(IDS, **options).logits, 1)
        return torch.cat([model(IDS).logits, steps], 1)

    wanted = logits_of(load(export))
    assert distance(logits_of(load_offloaded(export, "cpu")), wanted) < 1e-5
    with ShardedModel.from_pretrained(export, threads=1) as sharded:
        assert distance(logits_of(sharded), wanted) < 1e-5


def test_gradients_pass_through_rounded_inputs(run, tiny):
    source = tiny("mixtral", layers=2, dtype=torch.float32)
    export, _ = run(source, scheme="FP8_DYNAMIC", method="rtn")

    def gradient(model):
        x = torch.randn(1, 8, model.config.hidden_size, generator=torch.Generator().manual_seed(0))
        output = model.model.layers[0].mlp(x.requires_grad_())
        return torch.autograd.grad(output.sum(), x)[0]

    assert distance(gradient(load_offloaded(export, "cpu")), gradient(load(source))) < 0.2


def test_a_rounding_that_cannot_be_imitated_is_refused(run, tiny):
    export, _ = run(tiny(), method="rtn")
    config = config_of(export)
    attention = {"targets": ["LlamaAttention"], "input_activations": PER_TOKEN}
    config["quantization_config"]["config_groups"]["attention"] = attention
    (export / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="attention's queries"):
        evaluate(tiny(), export, ROWS)
    with pytest.raises(InputError, match="attention's queries"):
        load_offloaded(export, "cpu")
