import shutil

import pytest
import torch
from safetensors.torch import save_file

from orchestrator import InputError, evaluate
from orchestrator.source.model_info import ModelInfo
from scripts.readback import decode, distance, load, logits, read_tensors
from scripts.tiny import token_rows
from workers.model.smoothing_mappings import find_mappings

SCHEDULES = pytest.mark.parametrize("schedule", ["pipeline", "sequential"])
ALONE = {"scheme": "none", "smoothing": "smoothquant", "group_size": None}
LLAMA = {
    "input_layernorm": "q_proj k_proj v_proj",
    "v_proj": "o_proj",
    "post_attention_layernorm": "gate_proj up_proj",
    "up_proj": "down_proj",
}


def leaf(name):
    return name.rpartition(".")[2]


def kl(source, out):
    return evaluate(source, out, token_rows([64] * 8, seed=4), threads=1, quiet=True)["kl"]


@pytest.fixture
def with_outliers(tiny, tmp_path):
    """The same function as a tiny model's, with a few input channels 30 times the others."""

    def make(family):
        folder = shutil.copytree(tiny(family, layers=2), tmp_path / family)
        weights, factors = (
            read_tensors(folder),
            torch.ones(64).index_fill(0, torch.arange(0, 64, 20), 30),
        )
        for key, value in weights.items():
            if "layernorm" in key:
                weights[key] = value * factors
            elif leaf(key.removesuffix(".weight")) in (
                "q_proj",
                "k_proj",
                "v_proj",
                "gate_proj",
                "up_proj",
                "gate",
                "w1",
                "w3",
            ):
                weights[key] = value / factors
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        return folder

    return make


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", LLAMA),
        (
            "gemma2",
            {
                **LLAMA,
                "post_attention_layernorm": None,
                "pre_feedforward_layernorm": "gate_proj up_proj",
            },
        ),
        (
            "phi3",
            {
                "input_layernorm": "qkv_proj",
                "qkv_proj": "o_proj",
                "post_attention_layernorm": "gate_up_proj",
                "gate_up_proj": "down_proj",
            },
        ),
        ("mixtral", {**LLAMA, "post_attention_layernorm": "gate experts", "up_proj": None}),
        ("olmo2", {"v_proj": "o_proj", "up_proj": "down_proj"}),  # its norms follow the branches
    ],
)
def test_folds_are_found_from_the_block_itself(tiny, family, expected):
    model_info = ModelInfo(tiny(family, layers=2), False).check()
    folds = find_mappings(model_info.model, model_info.traits)[1]
    found = {leaf(fold.source): " ".join(map(leaf, fold.readers)) for fold in folds}
    assert found == {source: readers for source, readers in expected.items() if readers}


@pytest.mark.parametrize(
    ("family", "schedule"),
    [
        *((each, "pipeline") for each in ("llama", "opt", "phi3", "gemma3n_text", "deepseek_v3")),
        *((each, "sequential") for each in ("qwen2", "gemma2", "cohere", "qwen2_moe")),
    ],
)
def test_smoothing_alone_changes_weights_and_not_the_function(run, tiny, family, schedule):
    source = tiny(family)
    out, report = run(source, schedule=schedule, **ALONE)
    before, after = read_tensors(source), read_tensors(out)
    assert before.keys() == after.keys() and not report["notices"]
    assert sum(distance(after[key], value) > 0.05 for key, value in before.items()) >= 8
    assert distance(logits(load(out)), logits(load(source))) < 1e-4


@SCHEDULES
def test_a_fold_that_real_values_break_is_left_out(run, tiny, tmp_path, schedule):
    source = shutil.copytree(tiny("olmo", layers=1, clip_qkv=40.0), tmp_path / "clipped")
    weights = {k: v * 60 if "v_proj" in k else v for k, v in read_tensors(source).items()}
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    out, report = run(source, schedule=schedule, **ALONE)
    assert "v_proj is not smoothed" in report["notices"][0]
    assert distance(logits(load(out)), logits(load(source))) < 1e-4


@SCHEDULES
def test_smoothquant_rescues_integer_activations(run, with_outliers, schedule):
    source, options = with_outliers("llama"), {"scheme": "W8A8", "group_size": None}
    plain, _ = run(source, schedule=schedule, **options)
    smoothed, _ = run(source, schedule=schedule, smoothing="smoothquant", **options)
    assert kl(source, smoothed) < 0.2 * kl(source, plain)


@SCHEDULES
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_awq_beats_plain_rounding(run, with_outliers, family, schedule):
    source = with_outliers(family)
    plain, _ = run(source, method="rtn")
    smoothed, report = run(source, method="awq", schedule=schedule)
    assert kl(source, smoothed) < 0.6 * kl(source, plain) and not report["notices"]


def test_two_workers_find_the_factors_of_one(cluster, run, with_outliers):
    source, options = with_outliers("mixtral"), {"smoothing": "awq", "batch_tokens": 128}
    one, two = (run(source, workers=count, **options)[0] for count in (1, 2))
    key = "model.layers.0.post_attention_layernorm.weight"
    assert distance(decode(two)[key], decode(one)[key]) < 1e-3
    assert kl(source, two) == pytest.approx(kl(source, one), rel=0.3)


def test_mappings_and_ignore_choose_among_the_folds(run, tiny):
    mappings = [{"source": "re:.*layernorm", "into": "re:.*(q|up)_proj"}]
    _, report = run(tiny(), smoothing_mappings=mappings, smoothing_ignore="re:.*gate_proj", **ALONE)
    assert set(map(leaf, report["smoothed"])) == {"input_layernorm"}
    for wrong, message in (
        ({"source": "re:.*gate_proj"}, "matches no layer whose factors"),
        ({"source": "re:.*input_layernorm", "into": "re:.*o_proj"}, "does not feed re:.*o_proj"),
    ):
        with pytest.raises(InputError, match=message):
            run(tiny(), smoothing_mappings=[wrong], **ALONE)
