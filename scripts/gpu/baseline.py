"""What a block's calibration is compared with: llm-compressor, or a stated stand-in for it."""

import importlib.util
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from workers.compress import kernels
from workers.compress.grids import IntGrid
from workers.compress.problem import SolverSettings
from workers.compress.solver import solve

STAND_IN = "two passes with a float32 Hessian for each Linear, and the solver's torch code"


def finish(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def seconds_of(call: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    finish(device)
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    finish(device)
    return (time.perf_counter() - started) / repeats


def has_peer() -> bool:
    return importlib.util.find_spec("llmcompressor") is not None


def peer_seconds(source: Path, ids: Tensor, rows: int, group: int, device: torch.device) -> float:
    """Times llm-compressor's whole calibration, without loading or saving."""
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.utils import load_context
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    with load_context():
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    scheme = preset_name_to_scheme("W4A16", ["Linear"])
    scheme.weights.group_size = group
    recipe = GPTQModifier(config_groups={"weights": scheme}, ignore=["lm_head", r"re:.*\.gate$"])
    items: Any = [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in ids]
    unused = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
    data = torch.utils.data.DataLoader(items, rows)
    call = partial(oneshot, model=model, recipe=recipe, dataset=data, processor=unused)
    return seconds_of(call, device)


@torch.no_grad()
def stand_in_seconds(
    source: Path, ids: Tensor, rows: int, group: int, device: torch.device
) -> float:
    """For the first block, whose weights and inputs are on the device already."""
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype).model.to(device)
    block = model.layers[0]
    inputs = model.embed_tokens(ids.to(device)).split(rows)
    rotary = model.rotary_emb(inputs[0], torch.arange(ids.shape[1], device=device)[None])
    linears = [each for each in block.modules() if isinstance(each, nn.Linear)]
    hessians = {each: torch.zeros(2 * [each.in_features], device=device) for each in linears}
    settings = SolverSettings(grid=IntGrid(bits=4, group_size=group))

    def observe(module: Any, args: tuple[Tensor]) -> None:
        x = args[0].flatten(0, 1).float()
        hessians[module].addmm_(x.T, x)

    def calibrate() -> None:
        hooks = [each.register_forward_pre_hook(observe) for each in linears]
        for x in inputs:
            block(x, position_embeddings=rotary)
        for each, hook in zip(linears, hooks, strict=True):
            hook.remove()
            (solution,) = solve(each.weight[None], hessians[each][None], settings, dtype)
            each.weight.copy_(solution.quantized.dense())
        for x in inputs:
            block(x, position_embeddings=rotary)

    with mock.patch.object(kernels, "is_wanted", return_value=False):
        return seconds_of(calibrate, device)
