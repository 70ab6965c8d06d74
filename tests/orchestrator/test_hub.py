"""Models on a stand-in for the Hub, which wants a token and logs what is asked of it."""

import hashlib
import json
import re
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants, snapshot_download

from orchestrator import InputError, plan_job
from orchestrator.hub import find, locate
from orchestrator.survey import Survey
from scripts.tiny import tiny_model
from workers.errors import RunError
from workers.remote.depot import Depot, DepotLink
from workers.remote.hub import HubRepo, without_secrets
from workers.remote.supply import Supply

TOKEN, NAME = "hf_" + "s3cret" * 6, "someone/tiny"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, self.path.partition("?")[0]
        files = {each.name: each.read_bytes() for each in server.folder.iterdir()}
        commit = next(iter(re.findall("[0-9a-f]{40}", path)), server.head)
        name, status, headers = path.rpartition("/")[2], 200, {"X-Repo-Commit": commit}
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            status, body = 401, b""
        elif "/tree/" in path:
            listed = [(k, len(v), hashlib.sha1(v).hexdigest()) for k, v in files.items()]
            body = json.dumps(
                [{"type": "file", "path": k, "size": n, "oid": h} for k, n, h in listed]
            )
        elif path.startswith("/api/"):
            body = json.dumps(
                {"id": NAME, "sha": commit, "siblings": [{"rfilename": k} for k in files]}
            )
        elif name not in files:
            status, body, headers["X-Error-Code"] = 404, b"", "EntryNotFound"
        else:
            body, headers["ETag"] = files[name], hashlib.sha1(files[name]).hexdigest()
            if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
                status, body = 206, body[int(asked[1]) : int(asked[2]) + 1]
            elif self.command == "GET":
                server.downloads.append((commit, name))
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.head, server.downloads = tmp_path / "hub", "a" * 40, []
        tiny_model("llama").save_pretrained(server.folder, max_shard_size="150KB")
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def shards_fetched(hub):
    return [(commit, name) for commit, name in hub.downloads if name.endswith(".safetensors")]


def test_a_plan_and_a_refusal_download_no_weights(hub, run):
    there, here = (plan_job(model, group_size=32, gpu="h100") for model in (NAME, hub.folder))
    assert there == here | {"model": NAME}
    with pytest.raises(InputError, match="does not divide"):
        run(NAME, group_size=48)
    assert hub.downloads and not shards_fetched(hub)


@pytest.mark.parametrize("reaches_hub", [True, False])
def test_a_worker_fetches_only_its_shards_at_the_pinned_revision(
    hub, tmp_path, monkeypatch, reaches_hub
):
    source = find(NAME)
    listing = Survey(source.folder, False, source.repo).listing()
    hub.head = "b" * 40
    download = HubRepo.download

    def only_on_the_driver(repo, file):
        if threading.current_thread() is threading.main_thread():
            raise RunError("has no route")
        return download(repo, file)

    if not reaches_hub:
        monkeypatch.setattr(HubRepo, "download", only_on_the_driver)
    key = "model.layers.2.mlp.up_proj.weight"
    with closing(Depot("127.0.0.1", lambda *_: None)) as depot:
        files = Supply(listing, DepotLink(depot.address), tmp_path)
        assert torch.equal(files.checkpoint().read(key), tiny_model("llama").state_dict()[key])
    assert shards_fetched(hub) == [("a" * 40, listing.stored[key].file.name)]
    assert set(files.read_bytes) == {"hub" if reaches_hub else "driver"}
    assert TOKEN not in repr(listing)


def test_the_token_reaches_no_log_or_report(hub, run, capsys):
    out, _ = run(NAME, quiet=False)
    assert len(shards_fetched(hub)) > 2
    assert not [path for path in out.iterdir() if TOKEN.encode() in path.read_bytes()]
    assert TOKEN not in capsys.readouterr().err
    error = OSError(f"403 for https://me:pw@cdn.example/a?Signature=abc with {TOKEN}\nmore")
    assert without_secrets(error, TOKEN) == "403 for https://cdn.example/a with <token>"


@pytest.mark.parametrize("revision", [None, "a" * 40])
def test_offline_the_files_that_transformers_cached_are_enough(
    hub, run, monkeypatch, caplog, revision
):
    (hub.folder / "README.md").write_text("Not needed to load the model.")
    cached = snapshot_download(NAME, ignore_patterns="README.md")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert str(locate(NAME, revision)) == cached
    assert caplog.text.count("only the cached files") == 1
    assert (run(NAME, revision=revision)[0] / "config.json").exists()


def test_offline_a_model_whose_weights_are_not_cached_is_refused(hub, run, monkeypatch):
    with monkeypatch.context() as offline, pytest.raises(InputError, match="fetched from the Hub"):
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        run(NAME)
    snapshot_download(NAME, ignore_patterns="*-00002-of-*")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="-00002-of-"):
        run(NAME)


def test_a_run_whose_model_has_moved_on_is_told_its_revision(hub, run, tmp_path):
    run(NAME, tmp_path / "out", max_blocks=1)
    config = json.loads((hub.folder / "config.json").read_text())
    (hub.folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    hub.head = "b" * 40
    with pytest.raises(InputError, match=f"different model .*--revision {'a' * 40}"):
        run(NAME, tmp_path / "out")
    assert run(NAME, tmp_path / "out", revision="a" * 40)[1]["resumed_blocks"] == 1
