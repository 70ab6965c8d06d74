import copy
import json
import shutil
from functools import wraps

import pytest
import torch
from accelerate import cpu_offload
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    FineGrainedFP8Config,
    PreTrainedTokenizerFast,
)

from orchestrator import InputError, evaluate, plan_job
from scripts.readback import read_tensors
from scripts.tiny import tiny_model
from workers.model.pretrained import load_offloaded
from workers.offload import offloaded_dispatch

IDS = torch.arange(3, 35)[None]
PLAIN = {"data": None, "method": "rtn"}
load = AutoModelForCausalLM.from_pretrained
TEXTS = [" ".join(map(str, range(start, start + 40))) for start in range(3, 83, 10)]


def new_tokenizer():
    words = Tokenizer(models.WordLevel({str(n): n for n in range(256)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words)


def shards(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


@pytest.mark.parametrize("family", ["llama", "mixtral", "gemma3"])
def test_it_gives_its_saved_folders_bytes_and_is_left_as_it_was(run, tmp_path, family):
    model = tiny_model(family).train()
    state = copy.deepcopy(model.state_dict())
    config = copy.deepcopy(vars(model.config))
    scratch = tmp_path / "scratch"
    out, _ = run(model, scratch_dir=scratch)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert vars(model.config) == config
    assert model.training and all(each.requires_grad for each in model.parameters())
    assert not list(scratch.rglob("*.safetensors"))

    model.save_pretrained(tmp_path / "saved")
    wanted, _ = run(tmp_path / "saved")
    assert shards(out) == shards(wanted)
    assert (out / "config.json").read_text() == (wanted / "config.json").read_text()


def test_a_merged_lora_and_new_tokens_are_in_the_export(run, tiny):
    model = AutoModelForCausalLM.from_pretrained(tiny(layers=1))
    tokenizer = new_tokenizer()
    tokenizer.add_tokens(["<tool>"])
    model.resize_token_embeddings(257, mean_resizing=False)
    adapted = get_peft_model(model, LoraConfig(target_modules=["o_proj"], init_lora_weights=False))
    with pytest.raises(InputError, match="merge_and_unload"):
        run(adapted)
    merged = adapted.merge_and_unload()
    data = [f"<tool> {text}" for text in TEXTS]
    out, _ = run(merged, data=data, samples=8, tokenizer=tokenizer, ignore="re:.*o_proj")
    name = "model.layers.0.self_attn.o_proj.weight"
    assert torch.equal(read_tensors(out)[name], merged.get_parameter(name))
    assert not torch.equal(read_tensors(out)[name], read_tensors(tiny(layers=1))[name])
    assert AutoModelForCausalLM.from_pretrained(out).lm_head.out_features == 257
    assert AutoTokenizer.from_pretrained(out)("<tool>").input_ids == [256]
    loss = evaluate(merged, out, data, tokenizer=tokenizer, quiet=True)
    assert 0 < loss["kl"] < 1
    assert evaluate(merged, merged, data, tokenizer=tokenizer, quiet=True)["kl"] == 0


def test_its_folder_gives_the_tokenizer_and_is_never_replaced(run, tiny, tmp_path):
    folder = shutil.copytree(tiny(layers=1), tmp_path / "origin")
    new_tokenizer().save_pretrained(folder)
    (folder / "LICENSE").write_text("terms")
    model = AutoModelForCausalLM.from_pretrained(folder)
    out, report = run(model, data=TEXTS, samples=8)
    assert report["model"] == plan_job(model, group_size=32)["model"] == "origin"
    assert (out / "LICENSE").read_text() == "terms"
    again = AutoModelForCausalLM.from_pretrained(out)
    with pytest.raises(InputError, match=str(out)):
        run(again, out, data=None, method="rtn", overwrite=True)


def test_a_run_resumes_only_with_the_same_weights(run, tmp_path):
    model = tiny_model("llama", layers=2)
    out = tmp_path / "out"
    run(model, out, max_blocks=1)
    with pytest.raises(InputError, match="a different model"):
        run(copy.deepcopy(model).apply(lambda m: getattr(m, "reset_parameters", int)()), out)
    assert run(model, out)[1]["resumed_blocks"] == 1
    assert run(model, out)[1]["status"] == "complete"


def test_wrong_arguments_are_named(run, tiny):
    with pytest.raises(InputError, match="not Linear"):
        run(torch.nn.Linear(2, 2))
    with pytest.raises(InputError, match="go with a loaded model"):
        run(tiny(), tokenizer=new_tokenizer())
    with pytest.raises(InputError, match="tokenizer= takes a loaded tokenizer, not str"):
        run(tiny_model("llama", layers=1), tokenizer="gpt2")
    with pytest.raises(InputError, match="the loaded model has no tokenizer"):
        run(tiny_model("llama", layers=1), data=TEXTS)


def doubled(module):
    inner = module.forward
    module.forward = wraps(inner)(lambda x: 2 * inner(x))


CHANGES = {
    r"down_proj\.bias was added": lambda block: setattr(
        block.mlp.down_proj, "bias", nn.Parameter(torch.ones(64))
    ),
    "act_fn is a ReLU": lambda block: setattr(block.mlp, "act_fn", nn.ReLU()),
    "mlp has a hook": lambda block: block.mlp.register_forward_hook(lambda *each: 2 * each[-1]),
    "0 has a hook": lambda block: block.register_forward_pre_hook(lambda _, x: (2 * x[0],)),
    "mlp has a replaced forward": lambda block: doubled(block.mlp),
    "scaling is 1.0": lambda block: setattr(block.self_attn, "scaling", 1.0),
    "is_causal is False": lambda block: setattr(block.self_attn, "is_causal", False),
    "adapter was added": lambda block: block.add_module("adapter", nn.Linear(64, 64)),
    "up_proj.weight has shape": lambda block: setattr(
        block.mlp, "up_proj", nn.Linear(64, 8, False)
    ),
    "up_proj.weight is on the meta device": lambda block: block.mlp.up_proj.to("meta"),
}


@pytest.mark.parametrize("words", CHANGES)
def test_a_change_that_no_checkpoint_holds_is_refused(run, tiny, words):
    model = load(tiny(layers=1))
    CHANGES[words](model.model.layers[0])
    with pytest.raises(InputError, match=words):
        run(model, **PLAIN)


def test_changed_tables_depths_and_classes_are_refused(run, tiny, monkeypatch):
    model = load(tiny(layers=2))
    model.model.rotary_emb.inv_freq /= 4
    with pytest.raises(InputError, match="inv_freq has other values"):
        run(model, **PLAIN)
    model = load(tiny(layers=2))
    del model.model.layers[1]
    with pytest.raises(InputError, match=r"layers\.1 was removed"):
        run(model, **PLAIN)
    model.config.num_hidden_layers = 1
    assert not [key for key in read_tensors(run(model, **PLAIN)[0]) if "layers.1." in key]
    monkeypatch.setattr(type(model.model.layers[0].mlp), "forward", lambda self, x: x)
    with pytest.raises(InputError, match=r"LlamaMLP\.forward was patched"):
        run(model, **PLAIN)


def trained(model):
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    model.train()(IDS, labels=IDS, output_hidden_states=True).loss.backward()
    model.config.pad_token_id = 5
    model.forward = torch.compile(model.forward)
    return model


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize(
    "loader",
    [
        lambda folder, _: trained(load(folder)),
        lambda folder, _: cpu_offload(load(folder), torch.device("cpu")),
        lambda folder, spill: load(
            folder, device_map={"model": "disk", "lm_head": "cpu"}, offload_folder=spill
        ),
        lambda folder, _: offloaded_dispatch(load(folder), "cpu", "cpu"),
        lambda folder, _: load_offloaded(folder, "cpu"),
    ],
    ids=["trained", "accelerate", "device_map", "dispatched", "load_offloaded"],
)
def test_a_model_that_was_only_used_gives_its_folders_export(run, tiny, tmp_path, family, loader):
    folder = tiny(family, layers=2)
    model = loader(folder, tmp_path / "spill")
    wanted = shards(run(folder, **PLAIN)[0])
    assert shards(run(model, **PLAIN)[0]) == wanted
    model.config.name_or_path = ""
    assert shards(run(model, **PLAIN)[0]) == wanted


def edit(folder, tensors=(), **settings):
    save_file(read_tensors(folder) | dict(tensors), folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config_of(folder) | settings))


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.fixture
def drafted(tiny, tmp_path):
    folder = shutil.copytree(tiny("deepseek_v3", layers=2), tmp_path / "origin")
    last = {key: each for key, each in read_tensors(folder).items() if ".layers.1." in key}
    draft = {key.replace(".layers.1.", ".layers.2."): each * 2 for key, each in last.items()}
    draft |= {f"model.layers.2.{name}.weight": torch.ones(64) for name in ("enorm", "hnorm")}
    edit(
        folder,
        draft | {"model.layers.2.eh_proj.weight": torch.randn(64, 128)},
        num_nextn_predict_layers=1,
    )
    return folder


def test_the_export_has_all_that_its_origins_export_has(run, drafted):
    (drafted / "MODEL_LICENSE").write_text("terms")
    (drafted / "train.json").write_text("[]")
    (drafted / "generation_config.json").write_text('{"temperature": 0.6}')
    wanted, _ = run(drafted, mtp=True, **PLAIN)
    out, report = run(load(drafted), mtp=True, **PLAIN)
    assert "model.layers.2.eh_proj.weight" in read_tensors(out)
    assert shards(out) == shards(wanted)
    assert config_of(out) == config_of(wanted)
    assert {path.name for path in out.iterdir()} == {path.name for path in wanted.iterdir()}
    assert json.loads((out / "generation_config.json").read_text())["temperature"] == 0.6
    assert any("train.json" in each for each in report["notices"])

    export = load(run(drafted, scheme="W8A16", **PLAIN)[0])
    assert "model.layers.2.eh_proj.weight" in read_tensors(run(export, **PLAIN)[0])


def test_draft_layers_that_are_gone_are_no_longer_declared(run, drafted):
    model = load(drafted)
    (drafted / "model.safetensors").rename(drafted.with_name("moved"))
    out, report = run(model, **PLAIN)
    assert not config_of(out).get("num_nextn_predict_layers")
    assert any("no multi-token prediction" in each for each in report["notices"])


def test_an_embedding_model_keeps_its_pooling(run, tmp_path):
    tiny_model("llama", layers=1).model.save_pretrained(folder := tmp_path / "origin")
    (folder / "modules.json").write_text('[{"path": "1_Pooling", "type": "Pooling"}]')
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    out, _ = run(AutoModel.from_pretrained(folder), **PLAIN)
    for name in ("modules.json", "1_Pooling/config.json"):
        assert (out / name).read_text() == (folder / name).read_text()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"scheme": "W4A16_ASYM"}),
        ("llama", {"scheme": "W4A16", "no_compress": True}),
        ("llama", {"scheme": "FP8_DYNAMIC"}),
        ("llama", {"scheme": "W8A8", "kv_cache": "fp8", "group_size": None}),
        ("qwen3_moe", {"scheme": "W4A16"}),
    ],
)
def test_a_loaded_export_has_its_folders_loss_before_and_after_it_has_run(
    run, tiny, rows, family, options
):
    source = tiny(family, layers=2)
    out, _ = run(source, method="rtn", **options)
    wanted = evaluate(source, out, rows, quiet=True)["kl"]
    model = load(out)
    for _ in range(2):
        assert evaluate(source, model, rows, quiet=True)["kl"] == pytest.approx(wanted, rel=0.02)
        model(IDS)


@pytest.mark.parametrize("has_origin", [True, False])
def test_a_dequantized_model_is_a_dense_one(run, tiny, tmp_path, has_origin):
    folder = shutil.copytree(tiny(layers=1), tmp_path / "origin")
    codes = {}
    for key, each in read_tensors(folder).items():
        if key.endswith("proj.weight"):
            codes[key] = (each * 512).to(torch.float8_e4m3fn)
            codes[f"{key}_scale_inv"] = torch.full([n // 32 for n in each.shape], 1 / 512)
    edit(folder, codes, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    model = load(folder, quantization_config=FineGrainedFP8Config(dequantize=True))
    if not has_origin:
        model.config.name_or_path = ""
    assert shards(run(model, **PLAIN)[0]) == shards(run(folder, **PLAIN)[0])
