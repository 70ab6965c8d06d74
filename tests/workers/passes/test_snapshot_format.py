"""Snapshot files: what real families carry comes back as it was, and nothing else is read."""

import dataclasses
import os
import pickle
from collections import OrderedDict, UserDict
from collections.abc import Mapping
from pathlib import Path

import pytest
import torch
from transformers.modeling_outputs import BaseModelOutputWithPooling

from scripts.tiny import tiny_model
from workers.errors import SnapshotLost
from workers.model.replay import Activations, Keep, Omitted, Replay
from workers.passes.snapshots import Unsavable, decode, encode

RELEASED = Path(__file__).parents[2] / "released"
PAIR = RELEASED / "runs/sequential-chats.partial/.shardline/activations/activations-2-3"


def file_of(value):
    return bytearray().join(encode(value))


def described(value):
    """Equal only for values of the same types, order and bytes."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, repr(value.tolist())
    if isinstance(value, Mapping):
        attributes = getattr(value, "__dict__", None)
        return type(value), described(list(value.items())), attributes and described(attributes)
    if dataclasses.is_dataclass(value):
        return type(value), described(vars(value))
    if isinstance(value, list | tuple):
        return type(value), list(map(described, value))
    return type(value), repr(value)


def test_every_kind_of_value_comes_back():
    grid = torch.arange(12.0).view(3, 4)
    tensors = [grid.T, grid[1:], grid[:1, 2], grid[1, 1], grid[:0], grid > 4, grid.bfloat16()]
    tensors += [grid.to(torch.float8_e4m3fn), torch.ones(1).expand(2, 3), (grid * 1j).conj()]
    output = BaseModelOutputWithPooling(last_hidden_state=grid, hidden_states=(grid, None))
    output.deepstack = [grid]
    plain = [None, True, 2**70, float("-inf"), "two\nlines", torch.Size([2]), torch.int8, ()]
    shared = {0: {1: grid, "1": UserDict(a=grid), (2, 3): OrderedDict(b=plain)}}
    placeholders = Omitted((2, 3), torch.float16)
    activations = Activations(
        {"x": grid}, Keep.ALL_OUTPUTS, (placeholders, tensors), {"tower": [output]}, shared
    )
    value = {"compressed": activations, "original": activations}
    data = file_of(value)
    back = decode(data)
    data[:] = bytes(len(data))
    assert described(back) == described(value)
    assert back["compressed"].inputs["x"] is back["original"].shared[0][1]


def test_a_tensor_is_stored_once_and_not_copied_to_be_written():
    tensor = torch.zeros(1000, dtype=torch.uint8)
    _, piece = encode([tensor, tensor])
    tensor[0] = 7
    assert (len(piece), piece[0]) == (1000, 7)


def inputs_for(family, model):
    ids = torch.arange(3, 15)[None]
    if family == "gemma3":
        ids[0, 2:6] = model.config.image_token_index
        return {"input_ids": ids, "pixel_values": torch.randn(1, 3, 32, 32)}
    if family == "qwen3_vl":
        vision = model.config.vision_config
        ids[0, 1] = model.config.vision_start_token_id
        ids[0, 2:6] = model.config.image_token_id
        return {
            "input_ids": ids,
            "pixel_values": torch.randn(16, 3 * vision.temporal_patch_size * vision.patch_size**2),
            "image_grid_thw": torch.tensor([[1, 4, 4]]),
            "mm_token_type_ids": (ids == model.config.image_token_id).int(),
        }
    return {"input_ids": ids}


@pytest.mark.parametrize("keep", [Keep.LAST_OUTPUT, Keep.ENTRY_OUTPUTS])
@pytest.mark.parametrize("family", ["gemma3n_text", "gemma4_text", "qwen3_vl", "gemma3", "zamba2"])
@torch.no_grad()
def test_what_a_family_carries_comes_back(family, keep):
    model = tiny_model(family)
    stack = "model.language_model" if hasattr(model.model, "language_model") else "model"
    replay = Replay(model, [f"{stack}.layers.{at}" for at in range(4)], torch.device("cpu"))
    activations = Activations(inputs_for(family, model), keep)
    for block in replay.blocks[: 3 if keep else 1]:
        call = replay.call(activations)
        activations = replay.advance(activations, call, block(*call.args, **call.kwargs))
        assert described(decode(file_of(activations))) == described(activations)


@pytest.mark.parametrize(
    ("value", "named"),
    [({1}, "builtins.set"), (torch.nn.ReLU(), "ReLU"), (torch.ones(1, device="meta"), "meta")],
)
def test_what_is_not_plain_data_is_named(value, named):
    with pytest.raises(Unsavable, match=named):
        encode(Activations({}, Keep.LAST_OUTPUT, shared={0: {"state": [value]}}))


def test_released_files_decode_to_todays_classes():
    pair = decode(bytearray(PAIR.read_bytes()))
    assert {name: type(each) for name, each in pair.items()} == {
        "compressed": Activations,
        "original": Activations,
    }
    assert [type(each) for each in pair["original"].outputs] == [Omitted, torch.Tensor]

    image = decode(bytearray((RELEASED / "snapshots/llava").read_bytes()))
    (tower,) = image.entry["model.vision_tower"]
    assert type(tower) is BaseModelOutputWithPooling and image.keep is Keep.LAST_OUTPUT
    assert tower[0] == tower.last_hidden_state and tower.attentions is None
    assert tower["hidden_states"] == (Omitted((1, 17, 64), torch.float32),) * 3

    text = decode(bytearray((RELEASED / "snapshots/gemma3n").read_bytes()))
    shapes = [each.shape for pair in text.shared["shared_kv_states"].values() for each in pair]
    assert shapes == [(1, 2, 8, 16)] * 4
    for value in (pair, image, text):
        assert described(decode(file_of(value))) == described(value)


@pytest.mark.parametrize("released", [False, True])
def test_damage_is_never_another_error(released):
    data = bytearray(PAIR.read_bytes())
    data = data if released else file_of(decode(data))
    for damaged in [data[:length] for length in range(0, len(data), 7)] + [data + b"\0"]:
        with pytest.raises(SnapshotLost):
            decode(damaged)
    lost = 0
    for at in range(500):
        try:
            decode(data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :])
        except SnapshotLost:
            lost += 1
    assert lost > 250


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (b"snapshot 2", b"snapshot 3", "has format 3"),
        (b'"float32"', b'"load"', "no type 'load'"),
        (b'"tensor", 0', b'"code", 0', "not allowed"),
        (b"transformers.modeling_outputs", b"this", "this.BaseModel.* is not allowed"),
        (b"BaseModelOutputWithPooling", b"dataclass", "dataclass is not allowed"),
    ],
)
def test_an_unknown_version_or_name_is_refused(before, after, message):
    data = file_of(BaseModelOutputWithPooling(last_hidden_state=torch.ones(2)))
    with pytest.raises(SnapshotLost, match=message):
        decode(data.replace(before, after))


@pytest.mark.parametrize("depth", [0, 1, 2])
def test_a_released_file_can_run_no_code(tmp_path, depth):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    data = pickle.dumps(MakesAFolder())
    if depth == 2:
        data = pickle.dumps((data, []))
    if depth:
        data = pickle.dumps(data)
    with pytest.raises(SnapshotLost, match="mkdir is not allowed"):
        decode(bytearray(data))
    assert not (tmp_path / "made").exists()
