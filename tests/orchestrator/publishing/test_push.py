import json
import shutil
import socket
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.utils import _http

from orchestrator import InputError, RunError, push, verify
from orchestrator.publishing import push as pushing
from scripts.readback import load, logits
from scripts.testbed.hub import READER, WRITER, Repo, mock_hub
from workers.storage import retries

NAME = "someone/tiny-w4"


@pytest.fixture
def hub(monkeypatch):
    with mock_hub() as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        for module in (_http, retries):
            clock = SimpleNamespace(**vars(module.time) | {"sleep": lambda _: None})
            monkeypatch.setattr(module, "time", clock)
        monkeypatch.setenv("HF_TOKEN", WRITER)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server


def downloaded(hub, folder):
    for name, content in hub.repos[NAME].files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def test_a_push_that_is_cut_off_ends_whole(hub, tiny, run, rows_file, tmp_path, monkeypatch):
    monkeypatch.setattr(pushing, "COMMIT_FILES", 1)
    hub.most_uploads = 2
    out = tmp_path / "my export"
    with pytest.raises(RunError, match=f"this resumes: shardline push '{out}' {NAME}"):
        run(tiny(), out, data=rows_file, eval_data=rows_file, push_to_hub=NAME)
    repo = hub.repos[NAME]
    assert repo.is_private and len(repo.files) == 2

    hub.most_uploads = float("inf")
    result = push(out, NAME, quiet=True)
    assert (result["skipped_shards"], result["sent_shards"]) == (2, 3)
    assert len(hub.uploads) == len(set(hub.uploads)) == 5
    assert ["config.json" in files for files in repo.history] == [False] * 5 + [True]
    copy = downloaded(hub, tmp_path / "copy")
    assert verify(copy)["notices"] == verify(out)["notices"]
    assert torch.equal(logits(load(copy)), logits(load(out)))

    assert "shardline.log" not in repo.files and (out / "shardline.log").exists()
    text = b"".join(v for k, v in repo.files.items() if not k.endswith(".safetensors")).decode()
    for private in (tmp_path.parent, socket.gethostname(), WRITER, "my export", "quantize("):
        assert str(private) not in text
    assert "quantize(" in json.loads((out / "shardline-report.json").read_text())["command"]
    assert f"vllm serve {NAME}" in repo.files["README.md"].decode()


@pytest.mark.parametrize(
    ("token", "exists", "cause"),
    [
        (READER, False, "must be allowed to write"),
        (READER, True, "write token"),
        ("hf_unknown", False, "Invalid credentials"),
        (None, False, "needs a token"),
    ],
)
def test_the_permission_is_checked_before_the_work(
    hub, tiny, run, tmp_path, monkeypatch, token, exists, cause
):
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "none"))
    monkeypatch.setenv("HF_TOKEN", token or "")
    if exists:
        hub.repos[NAME] = Repo(is_private=False)
    with pytest.raises(InputError, match=cause):
        run(tiny(), push_to_hub=NAME)
    assert not list(tmp_path.iterdir())


def test_another_model_is_replaced_only_on_request_and_at_once(hub, tiny, run, tmp_path):
    theirs = {"config.json": b"{}", "model.safetensors": b"old", "notes.txt": b"mine"}
    hub.repos[NAME] = repo = Repo(is_private=False, files=dict(theirs))
    with pytest.raises(InputError, match="holds another model's files"):
        run(tiny(), push_to_hub=NAME)
    out, _ = run(tiny(), data=None, method="rtn")
    with pytest.raises(InputError, match="holds another model's files"):
        push(out, NAME)
    assert repo.files == theirs

    (out / "README.md").write_text("My own words.")
    (out / "rows.jsonl").write_text("private")
    push(out, NAME, overwrite=True, quiet=True)
    assert all("model.safetensors" in files for files in repo.history[:-1])
    assert not {"model.safetensors", "rows.jsonl"} & repo.files.keys()
    assert (repo.files["notes.txt"], repo.files["README.md"]) == (b"mine", b"My own words.")
    assert not repo.is_private
    verify(downloaded(hub, tmp_path / "copy"))


def test_only_a_sound_export_is_pushed(hub, tiny, run):
    with pytest.raises(InputError, match="not a finished export"):
        push(tiny(), NAME)
    out, _ = run(tiny(), data=None, method="rtn")
    with next(out.glob("*.safetensors")).open("r+b") as shard:
        shard.seek(-1, 2)
        shard.write(b"\x55")
    with pytest.raises(RunError, match="damaged"):
        push(out, NAME)
    assert not hub.uploads


def test_an_export_in_a_bucket_is_pushed(hub, tiny, run, bucket, tmp_path):
    run(tiny(), f"s3://{bucket.name}/out", data=None, method="rtn", push_to_hub=NAME)
    assert verify(downloaded(hub, tmp_path / "copy"))["checksums"]


def test_a_released_export_is_pushed(hub, tmp_path, request):
    out = shutil.copytree(request.config.rootpath / "tests/released/export", tmp_path / "out")
    push(out, NAME, quiet=True)
    verify(downloaded(hub, tmp_path / "copy"))
    assert "shardline.log" not in hub.repos[NAME].files
