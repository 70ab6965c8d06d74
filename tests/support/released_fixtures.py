"""How `tests/released` was made: by the released code, which this script only calls.

    git worktree add ../released 9c78785
    cd ../released
    TESTS=../shardline/tests
    PYTHONPATH=. python $TESTS/support/released_fixtures.py first $TESTS/released

The folder `second` in it was added in the same way, with `second` for `first`, by commit c502e0d.

The fixtures stand for files that users already have. When a test of them fails, fix the code.
"""

import json
import os
import pickle
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from orchestrator import quantize
from orchestrator.recipe import load_recipe
from scripts.tiny import save_tiny, token_rows

COMMON = {"group_size": 32, "threads": 1, "quiet": True, "dtype": "float32", "batch_tokens": 64}
RUNS: dict[str, dict[str, Any]] = {
    "pipeline": {"model": "llama", "data": "rows.jsonl", "schedule": "pipeline", "shuffle": False},
    "sequential-chats": {"model": "llama", "data": "chats.jsonl", "samples": 8, "seed": 3},
    "sequential-gpt-oss": {"model": "gpt-oss", "data": "rows.jsonl", "shuffle": False},
}
# These leave the compute type to the run, which chose float32.
SECOND = {"group_size": 32, "threads": 1, "quiet": True, "batch_tokens": 64, "samples": 6}
SECOND_RUNS: dict[str, dict[str, Any]] = {
    "segments": {"segments": 2, "max_blocks": 2},
    "guided": {"guided": True, "max_blocks": 1},
    "bucket": {"guided": True, "max_blocks": 2},
}
RECIPE = {
    "scheme": "W4A16",
    "group_size": 32,
    "damping": 0.02,
    "ignore": ["re:.*layers.0.self_attn.o_proj"],
    "groups": [{"targets": "re:.*down_proj", "scheme": "W8A16", "method": "rtn"}],
}
TEMPLATE = "<s> {% for turn in messages %}{{ turn.role }} {{ turn.content }} {% endfor %}"


def tokenizer(**settings: Any) -> Any:
    vocabulary = {"?": 0, "<s>": 1, "user": 2, "assistant": 3, "<image>": 255}
    vocabulary |= {f"w{number}": number for number in range(4, 255)}
    words = Tokenizer(models.WordLevel(vocabulary, "?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", **settings)


def write_rows(name: str, rows: list[dict[str, Any]]) -> None:
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_inputs() -> None:
    small = {"layers": 3, "hidden_size": 32, "head_dim": 8}
    save_tiny("llama", Path("llama"), torch.bfloat16, intermediate_size=64, **small)
    tokenizer(chat_template=TEMPLATE).save_pretrained("llama")
    save_tiny("gpt_oss", Path("gpt-oss"), torch.bfloat16, intermediate_size=32, **small)
    write_rows("rows.jsonl", [{"input_ids": row} for row in token_rows([32, 32, 32, 30, 25, 9])])
    chats = []
    for row in token_rows(list(range(10, 30)), seed=1):
        words = [f"w{number}" for number in row]
        question = {"role": "user", "content": " ".join(words[:5])}
        answer = {"role": "assistant", "content": " ".join(words[5:])}
        chats.append({"messages": [question, answer]})
    write_rows("chats.jsonl", chats)


def unfinished_run(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """Two of three blocks. Returns the job, and what the layout digest of its snapshot covers."""
    report = quantize(out=f"runs/{name}", max_blocks=2, **options)
    partial = Path(f"runs/{name}.partial")
    (partial / "shardline.log").unlink()
    (partial / ".shardline/lock").unlink(missing_ok=True)
    folder = partial / ".shardline/activations"
    saved = json.loads((folder / "index.json").read_text())["blocks"]["2"]
    shapes = []
    for number in sorted(number for number in map(int, saved) if number >= 0):
        with (folder / saved[str(number)]["file"]).open("rb") as file:
            _, tensors = pickle.loads(pickle.load(file))
        shapes.append(tensors[0].shape)  # the micro-batch's token ids come first
    return {"options": options, "versions": report["versions"], "shapes": shapes}


def keep_snapshot(name: str, model: Path, data: Any, work: Path) -> None:
    """One micro-batch of a family that carries more between its blocks than hidden states."""
    quantize(model, work / name, data, max_blocks=3, schedule="pipeline", **COMMON)
    Path("snapshots").mkdir(exist_ok=True)
    saved = work / f"{name}.partial/.shardline/activations/activations-3-0"
    shutil.copyfile(saved, f"snapshots/{name}")


def keep_snapshots(work: Path) -> None:
    keep_snapshot("gemma3n", save_tiny("gemma3n_text", work / "text"), token_rows([8]), work)
    llava = save_tiny("llava", work / "vision")
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32),
        tokenizer(extra_special_tokens={"image_token": "<image>"}),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    ).save_pretrained(llava)
    Image.radial_gradient("L").convert("RGB").save(work / "image.png")
    keep_snapshot("llava", llava, [{"text": "<image> w9", "image": str(work / "image.png")}], work)


def first_release(folder: Path) -> None:
    folder.mkdir()
    os.chdir(folder)
    write_inputs()
    runs = {name: unfinished_run(name, COMMON | options) for name, options in RUNS.items()}
    Path("runs/jobs.json").write_text(json.dumps(runs) + "\n")
    quantize("llama", "export", "rows.jsonl", recipe=RECIPE, eval_data="chats.jsonl", **COMMON)
    for made_again in ("shardline.log", "shardline-report.html"):
        Path("export", made_again).unlink()
    wide = RECIPE | {"method": "awq", "sparsity": "2:4", "pruning": "wanda", "kv_cache": "fp8"}
    recipe = load_recipe(wide, {"smoothing_mappings": [{"source": "re:.*input_layernorm"}]})
    Path("recipe.yaml").write_text(recipe.to_yaml())
    Path("recipe-settings.json").write_text(recipe.model_dump_json() + "\n")
    with tempfile.TemporaryDirectory() as work:
        keep_snapshots(Path(work))


def unfinished_in_a_bucket(target: Path, options: dict[str, Any]) -> None:
    """The model is in the bucket too. The run's objects are copied into `target`."""
    from scripts.testbed.s3 import NO_CLOUD, Objects, s3_server  # the first release had none

    with s3_server() as gateway:
        os.environ.update(NO_CLOUD, AWS_ENDPOINT_URL=gateway.url, NO_PROXY="127.0.0.1")
        bucket = Objects(gateway, "released")
        model = bucket.upload(Path("llama"), "llama")
        quantize(model, f"{bucket.url}/out", "rows.jsonl", **options)
        bucket.download("out", target)


def second_release(folder: Path) -> None:
    """An export, and three unfinished runs, of the first release's model and rows."""
    os.chdir(folder)
    Path("second").mkdir()
    jobs = {name: SECOND | options for name, options in SECOND_RUNS.items()}
    for name, options in jobs.items():
        if name == "bucket":
            unfinished_in_a_bucket(Path("second/bucket"), options)
        else:
            quantize("llama", f"second/{name}", "rows.jsonl", **options)
    jobs["export"] = SECOND | {"recipe": RECIPE, "eval_data": "chats.jsonl"}
    quantize("llama", "second/export", "rows.jsonl", **jobs["export"])
    for made_again in ("shardline.log", "shardline-report.html", "lock"):
        for path in Path("second").rglob(made_again):
            path.unlink()
    Path("second/jobs.json").write_text(json.dumps(jobs) + "\n")


if __name__ == "__main__":
    release, place = sys.argv[1:]
    {"first": first_release, "second": second_release}[release](Path(place).absolute())
