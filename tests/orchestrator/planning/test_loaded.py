import copy
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from orchestrator import InputError, evaluate, plan_job
from scripts.readback import read_tensors
from scripts.tiny import tiny_model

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
