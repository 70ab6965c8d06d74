"""diffusers' models and pipelines under dispatch, beside plain ones."""

import copy

import diffusers
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model_state_dict

from scripts.sweep_offload import CLOSE, EQUAL, try_model
from scripts.tiny_diffusers import MODELS, tiny_diffusers
from workers.offload import offloaded_dispatch, offloaded_state_dict, remove_dispatch
from workers.offload.hooks import hook_of

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_its_plain_outputs_from_every_tier(name):
    outcomes = try_model(name)
    assert {outcome for outcome, _ in outcomes.values()} <= {EQUAL, CLOSE}, outcomes


def pipeline():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.CLIPTextConfig(
        **sizes, num_hidden_layers=2, vocab_size=4, bos_token_id=0, eos_token_id=1
    )
    words = {"<|startoftext|>": 0, "<|endoftext|>": 1, "a</w>": 2, "b</w>": 3}
    pipe = diffusers.StableDiffusionPipeline(
        unet=tiny_diffusers("UNet2DConditionModel")[0],
        vae=tiny_diffusers("AutoencoderKL")[0],
        text_encoder=transformers.CLIPTextModel(config).eval(),
        tokenizer=transformers.CLIPTokenizer(vocab=words, merges=[], model_max_length=8),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def image(pipe):
    generator = torch.Generator().manual_seed(0)
    return pipe("a b", num_inference_steps=1, generator=generator, output_type="pt").images


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    pipe, layers = pipeline(), {}
    for name, targets in (("unet", ["to_q", "to_v", "conv1"]), ("text_encoder", ["v_proj"])):
        model = getattr(pipe, name)
        model.add_adapter(
            LoraConfig(r=2, lora_alpha=2, target_modules=targets, init_lora_weights=False)
        )
        layers[f"{name}_lora_layers"] = get_peft_model_state_dict(model)
    pipe.save_lora_weights(folder := tmp_path_factory.mktemp("lora"), **layers)
    return folder / "pytorch_lora_weights.safetensors"


def calls(lora):
    yield lambda pipe: pipe.load_lora_weights(
        lora.parent, weight_name=lora.name, adapter_name="style"
    )
    yield lambda pipe: pipe.set_adapters("style", 0.5)
    yield lambda pipe: pipe.fuse_lora(lora_scale=3)
    yield lambda pipe: pipe.unfuse_lora()
    yield lambda pipe: pipe.fuse_lora(safe_fusing=True)
    yield lambda pipe: pipe.unload_lora_weights()
    yield lambda pipe: pipe.to("cpu")


@pytest.fixture(scope="module")
def plainly(lora):
    """The plain pipeline after all the calls, and its image after each."""
    pipe, images = pipeline(), []
    for call in calls(lora):
        call(pipe)
        images.append(image(pipe))
    assert not torch.allclose(images[-1], image(pipeline()), atol=1e-3)
    return pipe, images


@pytest.mark.parametrize("tier", ["cpu", "disk"])
@pytest.mark.parametrize("dispatched_at", [0, 1, 3])
def test_lora_calls_work_before_and_after_dispatch(lora, plainly, tier, dispatched_at, tmp_path):
    pipe, (plain, images) = pipeline(), plainly
    for at, call in enumerate(calls(lora)):
        if at == dispatched_at:
            offloaded_dispatch(pipe, "cpu", tier)
        call(pipe)
        if at >= dispatched_at:
            torch.testing.assert_close(image(pipe), images[at])
    assert pipe.device == pipe.unet.device == torch.device("cpu")
    for name in ("unet", "vae", "text_encoder"):
        ours = getattr(pipe, name)
        assert all(each.is_meta for each in ours.parameters())
        torch.testing.assert_close(
            offloaded_state_dict(ours), dict(getattr(plain, name).state_dict())
        )
    assert not hook_of(pipe.vae).holds
    pipe.unet.save_pretrained(tmp_path)
    saved = type(plain.unet).from_pretrained(tmp_path)
    torch.testing.assert_close(saved.state_dict(), plain.unet.state_dict())
    torch.testing.assert_close(image(copy.deepcopy(remove_dispatch(pipe))), images[-1])


@pytest.mark.parametrize("tier", ["cpu", "disk"])
def test_a_textual_inversion_is_loaded_after_dispatch(tier):
    pipes = offloaded_dispatch(pipeline(), "cpu", tier), pipeline()
    for pipe in pipes:
        torch.manual_seed(0)
        pipe.load_textual_inversion({"<new>": torch.arange(16.0)})
    ours, plain = (pipe.encode_prompt("a <new>", "cpu", 1, False)[0] for pipe in pipes)
    assert torch.equal(ours, plain)
