import time

import pytest
import torch
from torch.nn import functional as F

from orchestrator import BlockError, InputError
from scripts.readback import load, read_tensors
from scripts.tiny import token_rows
from workers.model.backward import draws_for

ROWS = token_rows([20, 18, 16, 9, 8])
IDS = torch.tensor(token_rows([64] * 5))
UP = "model.layers.{}.mlp.up_proj.weight"
IN_ORDER = {"samples": len(ROWS), "no_shuffle": True, "batch_tokens": 40}


def by_row(batches, pick):
    """Each row's real tokens. `ROWS` are longest first, as micro-batches are."""
    return [row[real] for each in batches for row, real in zip(pick(each), each.mask, strict=True)]


def wait_for(path):
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline, f"the other owner never came to {path.name}"
        time.sleep(0.01)


@pytest.mark.parametrize("pad", [False, True])
def test_pipeline_gives_the_original_models_activations_and_keeps_changes(on_two, tiny, pad):
    def fn(block, index, batches):
        block.mlp.up_proj.weight.mul_(3)
        return by_row(batches, lambda each: each.args[0]), [len(each.mask) for each in batches]

    plain = load(tiny())
    states = [plain(torch.tensor([row]), output_hidden_states=True).hidden_states for row in ROWS]
    with on_two(tiny()) as sharded:
        results = sharded.calibrate(ROWS, fn, schedule="pipeline", pad=pad, **IN_ORDER)
        for index, (inputs, sizes) in enumerate(results):
            torch.testing.assert_close(inputs, [each[index][0] for each in states])
            assert sizes == ([2, 1, 2] if pad else [1] * 5)
            key = UP.format(index)
            assert torch.equal(sharded.weights_map[key], 3 * read_tensors(tiny())[key])


def test_under_pipeline_both_owners_are_in_the_function_at_once(on_two, tiny, tmp_path):
    def meet(block, index, batches):
        (tmp_path / str(index)).touch()
        wait_for(tmp_path / str(index ^ 1))
        return index

    with on_two(tiny()) as sharded:
        assert sharded.calibrate(ROWS, meet, schedule="pipeline") == [0, 1, 2, 3]


def test_a_failure_under_pipeline_stops_later_blocks_and_loses_nothing(on_two, tiny):
    def fail_in_fn(block, index, batches):
        block.mlp.up_proj.weight.mul_(2)
        return 1 / (index - 1)

    def break_forward(block, index):
        if index == 1:
            block.mlp.forward = lambda x: {}["gone"]

    def doubled():
        keys = map(UP.format, range(4))
        return [sharded.weights_map[key].equal(2 * read_tensors(tiny())[key]) for key in keys]

    with on_two(tiny()) as sharded:
        with pytest.raises(ZeroDivisionError, match="in block 1"):
            sharded.calibrate(ROWS, fail_in_fn, schedule="pipeline")
        assert doubled() == [True, False, True, False]
        sharded.map_blocks(break_forward)
        for call in (
            lambda: sharded.calibrate(ROWS, lambda *_: None, schedule="pipeline"),
            lambda: sharded.calibrate(ROWS, lambda *_: None, gradients=True),
            lambda: sharded.calibrate(ROWS, lambda *_: None),
            lambda: sharded(IDS, batch_tokens=64),
        ):
            with pytest.raises(KeyError, match="gone") as caught:
                call()
            assert isinstance(caught.value, BlockError) and caught.value.block == 1
        sharded.map_blocks(lambda block, index: vars(block.mlp).pop("forward", None) and None)
        counts = sharded.calibrate(ROWS, lambda b, i, batches: len(batches), schedule="pipeline")
        assert counts == [5] * 4 and doubled() == [True, False, True, False]


def gradients_by_autograd(plain, seed):
    """Of each row at each block's output, for labels that the model itself draws."""
    found = [[] for _ in plain.model.layers]
    outputs = []
    for block in plain.model.layers:
        block.register_forward_hook(lambda module, args, output: outputs.append(output))
    lengths = list(map(len, ROWS))
    for row, draws in zip(ROWS, draws_for(sum(lengths), seed).split(lengths), strict=True):
        outputs.clear()
        logits = plain(torch.tensor([row])).logits[0]
        labels = (logits.softmax(-1).cumsum(-1) <= draws[:, None]).sum(-1)
        loss = F.cross_entropy(logits, labels, reduction="sum")
        for gradients, each in zip(found, torch.autograd.grad(loss, outputs), strict=True):
            gradients.append(each[0])
    return found


@pytest.mark.parametrize(
    ("family", "schedule", "pad"),
    [("llama", "sequential", False), ("llama", "pipeline", True), ("mixtral", "pipeline", True)],
)
def test_gradients_are_autograds_on_the_model_as_it_was(on_two, tiny, family, schedule, pad):
    def sharpen(block, index):
        block.self_attn.q_proj.weight.data.mul_(2)

    def fn(block, index, batches):
        sharpen(block, index)
        assert not any(each.gradient[~each.mask].any() for each in batches)
        return by_row(batches, lambda each: each.gradient)

    plain = load(tiny(family))
    for index, block in enumerate(plain.model.layers):
        sharpen(block, index)
    options = {"schedule": schedule, "pad": pad, "seed": 5} | IN_ORDER
    with on_two(tiny(family)) as sharded:
        sharded.map_blocks(sharpen)
        found = sharded.calibrate(ROWS, fn, gradients=True, **options)
    torch.testing.assert_close(found, gradients_by_autograd(plain, 5), rtol=1e-3, atol=1e-4)


def test_float16_gradients_come_at_their_true_size(on_one, tiny):
    def fn(block, index, batches):
        return torch.cat(by_row(batches, lambda each: each.gradient)).norm()

    with on_one(tiny(), dtype="float16") as sharded:
        found = sharded.calibrate(ROWS, fn, gradients=True, **IN_ORDER)
        assert sharded.calibrate(ROWS, lambda b, i, batches: batches[0].gradient) == [None] * 4
    expected = [torch.cat(each).norm() for each in gradients_by_autograd(load(tiny()), 0)]
    torch.testing.assert_close(found, expected, rtol=0.1, atol=0)


def test_bad_options_are_refused(on_one, tiny):
    with on_one(tiny()) as sharded:
        for options, message in (
            ({"schedule": "fast"}, "'sequential' or 'pipeline', not 'fast'"),
            ({"gradient": True}, "did you mean 'gradients'"),
        ):
            with pytest.raises(InputError, match=message):
                sharded.calibrate(ROWS, print, **options)
        with pytest.raises(InputError, match="batch_tokens"):
            sharded(IDS, batch_tokens=0)
    with on_one(tiny("cpmant")) as sharded, pytest.raises(InputError, match="leave out pad"):
        sharded.calibrate(ROWS, print, pad=True)


def test_micro_batches_of_a_forward_overlap_across_the_owners(on_two, tiny, tmp_path):
    def watch(block, index):
        def note(module, args):
            module.rows.append(len(args[0]))
            (tmp_path / f"{index}-{len(module.rows)}").touch()
            if (index, len(module.rows)) == (0, 2):  # the next block has begun on the first
                wait_for(tmp_path / "1-1")

        block.rows = []
        block.register_forward_pre_hook(note)

    with on_two(tiny()) as sharded:
        sharded.map_blocks(watch)
        sharded(IDS, batch_tokens=128)
        sharded(IDS)  # a user's hooks see whole batches unless they ask
        assert sharded.map_blocks(lambda block, index: block.rows) == [[2, 2, 1, 5]] * 4


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_forward_in_micro_batches_is_the_plain_one(on_two, tiny, family, monkeypatch):
    mask = (torch.arange(64) >= torch.tensor([[0], [9], [0], [60], [30]])).long()
    labels = IDS.masked_fill(mask == 0, -100)
    labels[2] = -100  # a micro-batch with no loss
    options = {"attention_mask": mask, "labels": labels, "output_hidden_states": True}
    with torch.no_grad():
        expected = load(tiny(family))(IDS, use_cache=False, **options)
    with on_two(tiny(family)) as sharded:
        counts, feeding = [], sharded._owners.feeding
        monkeypatch.setattr(
            sharded._owners, "feeding", lambda parts: counts.append(len(parts)) or feeding(parts)
        )
        for tokens in (None, 64):
            ours = sharded(IDS, batch_tokens=tokens, **options)
            assert type(ours) is type(expected)
            torch.testing.assert_close(dict(ours), dict(expected), rtol=1e-4, atol=1e-4)
        positions = torch.arange(64)[None]
        sharded(IDS, position_ids=positions)
        assert counts == [2, 5, 1]
        with pytest.raises(InputError, match=r"cannot cut up .* position_ids"):
            sharded(IDS, position_ids=positions, batch_tokens=64)
