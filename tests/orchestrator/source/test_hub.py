"""Models on a stand-in for the Hub, which wants a token and logs what is asked of it."""

import hashlib
import json
import re
import threading
from contextlib import ExitStack, closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlencode

import pytest
import torch
from huggingface_hub import constants, hf_hub_download, snapshot_download
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from orchestrator import InputError, ShardedModel, evaluate, plan_job
from orchestrator.base.settings import Resources
from orchestrator.cluster.launch import open_pool
from orchestrator.source.finding import find_model, locate
from orchestrator.source.model_info import ModelInfo
from scripts.readback import distance, logits, read_tensors
from scripts.testbed.gateway import FAULTS, gateway_to
from scripts.tiny import tiny_model
from workers import load_offloaded
from workers.errors import RunError
from workers.formats.hub import HubRepo
from workers.formats.source_reader import SourceReader
from workers.io import remote_folder
from workers.io.file_server import FileClient, FileServer
from workers.io.remote_folder import without_secrets

TOKEN, NAME = "hf_" + "s3cret" * 6, "someone/tiny"
UNLISTED = "other side files could not be looked for"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, self.path.partition("?")[0]
        paths = filter(Path.is_file, server.folder.rglob("*"))
        files = {each.relative_to(server.folder).as_posix(): each.read_bytes() for each in paths}
        commit = next(iter(re.findall("[0-9a-f]{40}", path)), server.head)
        revision, _, name = path.partition("/resolve/")[2].partition("/")
        status, headers = 200, {"X-Repo-Commit": commit}
        listing = "tree" if "/tree/" in path else "info" if path.startswith("/api/") else None
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            status, body = 401, b""
        elif listing in server.unlisted:
            status, body, headers = 404, b"", dict(server.listing_headers)
        elif NAME not in path:
            status, body, headers["X-Error-Code"] = 404, b"", "RepoNotFound"
        elif revision not in ("", "main", commit) or "/revision/v2" in path:
            status, body, headers["X-Error-Code"] = 404, b"", "RevisionNotFound"
        elif name in server.failing:
            status, body, headers["X-Error-Code"] = server.failing[name]
        elif listing == "tree":
            listed = [(k, len(v), hashlib.sha1(v).hexdigest()) for k, v in files.items()]
            body = json.dumps(
                [{"type": "file", "path": k, "size": n, "oid": h} for k, n, h in listed]
            )
        elif listing == "info":
            body = json.dumps(
                {"id": NAME, "sha": commit, "siblings": [{"rfilename": k} for k in files]}
            )
        elif name not in files:
            status, body, headers["X-Error-Code"] = 404, b"", "EntryNotFound"
        else:
            body, headers["ETag"] = files[name], hashlib.sha1(files[name]).hexdigest()
            if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
                status, body = 206, body[int(asked[1]) : int(asked[2]) + 1]
                server.ranges.append((commit, name, int(asked[1]), len(body)))
            elif self.command == "GET":
                server.downloads.append((commit, name))
        if status == 404 and server.bare_errors:
            headers = {}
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
def stack():
    with ExitStack() as entered:
        yield entered


@pytest.fixture
def hub(tmp_path, monkeypatch, stack):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.head, server.downloads = tmp_path / "hub", "a" * 40, []
        server.unlisted, server.listing_headers, server.failing = (), {}, {}
        server.bare_errors, server.ranges = False, []
        tiny_model("llama").save_pretrained(server.folder, max_shard_size="150KB")
        server.gateway = stack.enter_context(gateway_to(server.server_port))
        endpoint = server.gateway.url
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


@pytest.fixture
def mirror(hub):
    """It serves files, and answers a bare 404 for a listing and for whatever it lacks."""
    hub.unlisted, hub.bare_errors = ("info", "tree"), True
    return hub


def shards_fetched(hub):
    return [(commit, name) for commit, name in hub.downloads if name.endswith(".safetensors")]


def assert_planned_as_a_folder(hub):
    """Only a folder is read for its checksums."""
    there, here = (plan_job(model, group_size=32, gpu="h100") for model in (NAME, hub.folder))
    assert here.pop("disk_read_bytes") - there.pop("disk_read_bytes") == here["source_bytes"]
    assert there == here | {"model": NAME}


def test_a_plan_and_a_refusal_download_no_weights(hub, run):
    assert_planned_as_a_folder(hub)
    with pytest.raises(InputError, match="does not divide"):
        run(NAME, group_size=48)
    assert hub.downloads and not shards_fetched(hub)


@pytest.mark.parametrize("unlisted", [(), ("info", "tree")])
@pytest.mark.parametrize("reaches_hub", [True, False])
def test_a_worker_fetches_only_its_ranges_at_the_pinned_revision(
    hub, tmp_path, monkeypatch, reaches_hub, unlisted
):
    hub.unlisted = unlisted
    source = find_model(NAME)
    listing = ModelInfo(source, False).listing()
    hub.head = "b" * 40
    hub.ranges.clear()
    fetch_into = HubRepo.fetch_into

    def only_on_the_driver(repo, *piece):
        if threading.current_thread() is threading.main_thread():
            raise RunError("has no route")
        return fetch_into(repo, *piece)

    if not reaches_hub:
        monkeypatch.setattr(HubRepo, "fetch_into", only_on_the_driver)
    key = "model.layers.2.mlp.up_proj.weight"
    with open_pool(Resources(workers=1, address=None)) as pool:
        pool.serve(listing)
    with closing(FileServer("127.0.0.1", files=pool.files)) as server:
        files = SourceReader(listing, FileClient(server.address), tmp_path)
        assert torch.equal(files.checkpoint().read(key), tiny_model("llama").state_dict()[key])
    stored = listing.stored[key]
    assert hub.ranges == [("a" * 40, stored.file.name, stored.offset, stored.nbytes)]
    assert not shards_fetched(hub)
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


def files_of(folder):
    paths = filter(Path.is_file, folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@pytest.mark.parametrize(
    ("unlisted", "code"),
    [
        (("info",), None),
        (("tree",), None),
        (("tree",), "EntryNotFound"),
        (("info", "tree"), "RepoNotFound"),
        (("info", "tree"), "RevisionNotFound"),
    ],
)
def test_a_model_is_found_however_its_listing_is_refused(hub, caplog, unlisted, code):
    hub.unlisted, hub.listing_headers = unlisted, {"X-Error-Code": code} if code else {}
    hf_hub_download(NAME, "config.json")  # a part in the cache must not pass for the whole
    assert files_of(locate(NAME)) == files_of(hub.folder)
    assert caplog.text.count(UNLISTED) == 1 and "cannot be reached" not in caplog.text


@pytest.mark.parametrize("pickled", [False, True], ids=["safetensors", "pickled"])
@pytest.mark.parametrize("sharded", [False, True], ids=["single", "sharded"])
def test_unlisted_weights_of_every_kind_are_quantized(mirror, run, pickled, sharded):
    model = tiny_model("llama")
    if pickled or not sharded:
        for path in mirror.folder.glob("model*"):
            path.unlink()
    if pickled:
        state = model.state_dict()
        files = {
            key: f"pytorch_model-{at % 2}.bin" if sharded else "pytorch_model.bin"
            for at, key in enumerate(state)
        }
        for file in set(files.values()):
            torch.save({k: v for k, v in state.items() if files[k] == file}, mirror.folder / file)
        if sharded:
            index = json.dumps({"weight_map": files})
            (mirror.folder / "pytorch_model.bin.index.json").write_text(index)
    elif not sharded:
        model.save_pretrained(mirror.folder)
    assert sum(UNLISTED in notice for notice in plan_job(NAME, group_size=32)["notices"]) == 1
    assert not shards_fetched(mirror)
    report, local = (run(each, data=None, method="rtn")[1] for each in (NAME, mirror.folder))
    assert report["shards"] == local["shards"]
    assert sum(UNLISTED in notice for notice in report["notices"]) == 1


def test_an_unlisted_models_side_files_reach_the_export(mirror, run):
    words = Tokenizer(models.WordLevel({str(n): n for n in range(256)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.chat_template = "{% for turn in messages %}7 {{ turn.content }} {% endfor %}"
    tokenizer.save_pretrained(mirror.folder)
    tokenizer.save_pretrained(mirror.folder / "qformer_tokenizer")
    auto_map = {"AutoTokenizer": ["words.Slow", None], "AutoProcessor": "else/where--far.Far"}
    side_files = {
        "processor_config.json": json.dumps({"auto_map": auto_map}),
        "preprocessor_config.json": json.dumps({"auto_map": {"AutoImageProcessor": "eye.Eye"}}),
        "eye.py": "raise SystemExit('not trusted, so never run')",
        "words.py": "from .first import a\nVOCAB_FILES_NAMES = {'vocab_file': 'own.tiktoken'}",
        "first.py": "def a():\n    from . import second",
        "second.py": "from .first import a",
        "own.tiktoken": "YQ== 0",
        "spiece.model": "pieces",
        "LICENSE": "terms",
        "modules.json": '[{"path": ""}, {"path": "1_Pooling"}]',
        "1_Pooling/config.json": "{}",
    }
    (mirror.folder / "1_Pooling").mkdir()
    for name, text in (side_files | {"notes.txt": "nothing names this"}).items():
        (mirror.folder / name).write_text(text)
    out, report = run(NAME, data=[{"messages": [{"role": "user", "content": "3 4 5"}]}], samples=1)
    assert report["data"]["tokens"] == 4
    exported, source = files_of(out), files_of(mirror.folder)
    left = {name for name in source if exported.get(name) != source[name]}
    assert {name for name in left if ".safetensors" not in name} == {"config.json", "notes.txt"}


def test_further_chat_templates_come_where_their_folder_is_listed(hub):
    hub.unlisted = ("info",)
    (hub.folder / "additional_chat_templates").mkdir()
    (hub.folder / "additional_chat_templates/tools.jinja").write_text("{{ tools }}")
    assert files_of(locate(NAME)) == files_of(hub.folder)


def test_an_unlisted_model_is_evaluated_and_sharded(mirror, rows, caplog):
    figures = evaluate(NAME, mirror.folder, rows, revision="c" * 40, threads=1, quiet=True)
    assert figures["kl"] < 1e-6 and caplog.text.count(UNLISTED) == 1
    assert {commit for commit, _ in mirror.downloads} == {"c" * 40}
    with ShardedModel.from_pretrained(NAME, workers=1) as model:
        assert distance(logits(model), logits(tiny_model("llama"))) < 1e-5


@pytest.mark.parametrize("unlisted", [(), ("info", "tree")])
def test_load_offloaded_downloads_only_what_it_loads_and_then_works_offline(
    hub, monkeypatch, unlisted
):
    hub.unlisted = unlisted
    (hub.folder / "pytorch_model.bin").write_text("the same weights again")
    expected = logits(tiny_model("llama"))
    assert torch.equal(logits(load_offloaded(NAME, "cpu")), expected)
    assert {name for _, name in hub.downloads} == files_of(hub.folder).keys() - {
        "pytorch_model.bin"
    }
    with pytest.raises(InputError, match="has no revision 'v2'"):
        load_offloaded(NAME, "cpu", revision="v2")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert torch.equal(logits(load_offloaded(NAME, "cpu")), expected)


def test_a_model_from_a_mirror_is_there_offline(mirror, monkeypatch):
    folder = locate(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(NAME) == folder


@pytest.mark.parametrize("unlisted", [(), ("info", "tree")])
@pytest.mark.parametrize("bare_errors", [False, True])
def test_a_wrong_name_or_revision_and_a_gate_are_told_apart(hub, unlisted, bare_errors):
    hub.unlisted, hub.bare_errors = unlisted, bare_errors
    for revision in (None, "v2"):
        with pytest.raises(InputError, match="neither a local folder nor a model on the Hub"):
            find_model("someone/else", revision)
    with pytest.raises(InputError, match="has no revision 'v2'"):
        find_model(NAME, "v2")
    hub.failing["config.json"] = (403, b"", "GatedRepo")
    with pytest.raises(InputError, match="is gated"):
        find_model(NAME)


def test_a_file_that_a_mirror_fails_to_serve_is_not_taken_for_absent(mirror):
    mirror.failing["generation_config.json"] = (400, b"", "Broken")
    with pytest.raises(InputError, match=r"cannot fetch generation_config\.json"):
        find_model(NAME)
    mirror.failing.clear()
    next(mirror.folder.glob("*-00002-of-*")).unlink()
    with pytest.raises(InputError, match=r"lacks shards .*-00002-of-"):
        locate(NAME)


def test_what_the_index_omits_is_planned_for_and_training_state_is_never_fetched(hub, run):
    save_file({"mtp.fc.weight": torch.ones(64, 128)}, hub.folder / "mtp.safetensors")
    (hub.folder / "optimizer.pt").write_text("state")
    assert_planned_as_a_folder(hub)
    assert not shards_fetched(hub)
    out, report = run(NAME, data=None, method="rtn")
    assert "mtp.fc.weight" in read_tensors(out)
    assert report["left_out"] == {"training state": ["optimizer.pt"]}
    assert "optimizer.pt" not in dict(map(reversed, hub.downloads))


@pytest.fixture
def no_room(monkeypatch):
    """The cache's disk cannot take the weights, so one worker reads them as a cluster's would."""
    full = SimpleNamespace(disk_usage=lambda _: SimpleNamespace(free=1000))
    monkeypatch.setattr("orchestrator.source.finding.shutil", full)


def test_headers_take_one_read_a_shard_and_are_cached(hub):
    plan_job(NAME, group_size=32)
    shards = sorted(path.name for path in hub.folder.glob("*.safetensors"))
    for method in ("HEAD", "GET"):  # the first resolves it
        asked = [r.path.rpartition("/")[2] for r in hub.gateway.requests if r.method == method]
        assert sorted(name for name in asked if name in shards) == shards
    hub.ranges.clear()
    plan_job(NAME, group_size=32)
    assert not hub.ranges


@pytest.mark.parametrize("by_range", [False, True])
def test_a_tenth_of_the_answers_are_spoiled(hub, run, monkeypatch, request, by_range):
    expected = run(hub.folder)[1]["shards"]
    if by_range:
        request.getfixturevalue("no_room")
    monkeypatch.setenv(remote_folder.STALL_VARIABLE, "0.5")
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.5)
    hub.gateway.share = 0.1 if by_range else 0.25  # whole files take too few requests
    report = run(NAME)[1]
    assert report["shards"] == expected and not report["restarts"]
    assert set(hub.gateway.spoiled) == set(FAULTS)
    assert bool(shards_fetched(hub)) != by_range
    assert any("as they are needed" in notice for notice in report["notices"]) == by_range


@pytest.mark.parametrize(
    "headers",
    [{"Retry-After": "7"}, {"RateLimit": '"resolvers";r=0;t=7'}],
    ids=["plain", "its own"],
)
def test_the_hub_is_left_alone_for_as_long_as_it_asks(hub, monkeypatch, headers):
    repo = find_model(NAME).repo
    pauses = []

    def busy_once(handler, serve=Hub.do_GET):
        if pauses:
            return serve(handler)
        handler.send_response(429)
        for name, value in (headers | {"Content-Length": 0}).items():
            handler.send_header(name, value)
        handler.end_headers()

    monkeypatch.setattr(Hub, "do_HEAD", busy_once)
    monkeypatch.setattr(remote_folder, "time", SimpleNamespace(sleep=pauses.append))
    repo.fetch_into("config.json", 0, start := memoryview(bytearray(1)))
    assert bytes(start) == b"{" and len(pauses) == 1 and 7 < pauses[0] < 8


@pytest.fixture
def cdn(hub, stack, monkeypatch):
    """The Hub now redirects here, to an address that is signed for the range that was asked."""
    cdn = stack.enter_context(gateway_to(hub.server_port))
    cdn.resolved, cdn.refused, cdn.tokens, cdn.epoch = [], [], set(), 0

    def check_signature(request):
        cdn.tokens.add(request.headers.get("authorization"))
        signed = dict(parse_qsl(request.path.partition("?")[2]))
        asked = request.headers.get("range")
        if signed["epoch"] != str(cdn.epoch) or signed.get("range", asked) != asked:
            cdn.refused.append(request.path)
            return 403, b"AccessDenied"
        request.headers.update({"authorization": f"Bearer {TOKEN}", "x-cdn": "1"})

    def redirect(handler, serve=Hub.do_GET):
        name = handler.path.rpartition("/")[2]
        if handler.headers["x-cdn"] or not name.endswith(".safetensors"):
            return serve(handler)
        cdn.resolved.append(name)
        signed = urlencode({"epoch": cdn.epoch, "range": handler.headers["Range"] or ""})
        gives_address = "xet" not in handler.headers["Accept"]
        handler.send_response(302 if gives_address else 200)
        if gives_address:
            handler.send_header("Location", f"{cdn.url}{handler.path}?{signed}")
        handler.send_header("X-Linked-Size", (hub.folder / name).stat().st_size)
        handler.send_header("Content-Length", 0)
        handler.end_headers()

    cdn.before = check_signature
    monkeypatch.setattr(Hub, "do_GET", redirect)
    monkeypatch.setattr(Hub, "do_HEAD", redirect)
    monkeypatch.setattr(remote_folder, "PIECE_BYTES", 4096)
    return cdn


def test_a_run_resolves_each_file_once(hub, cdn, run, no_room):
    report = run(NAME)[1]
    assert report["shards"] == run(hub.folder)[1]["shards"]
    shards = sorted(path.name for path in hub.folder.glob("*.safetensors"))
    assert (sorted(cdn.resolved), cdn.refused, cdn.tokens) == (shards, [], {None})
    assert len(cdn.requests) > 10 * len(shards)


def test_threads_share_an_address_and_renew_it_once_when_it_expires(hub, cdn):
    repo, file = find_model(NAME).repo, min(hub.folder.glob("*.safetensors"))
    for cdn.epoch in range(3):
        repo.fetch_into(file.name, 0, data := memoryview(bytearray(repo.size(file.name))))
        assert data == file.read_bytes()
        assert cdn.resolved == [file.name] * (1 + cdn.epoch)
    assert cdn.refused and cdn.tokens == {None}


def test_an_address_that_is_refused_from_the_start_is_an_error_at_once(hub, cdn):
    repo, file = find_model(NAME).repo, min(hub.folder.glob("*.safetensors"))
    cdn.before = lambda _: (403, b"blocked")
    with pytest.raises(RunError, match=f"cannot fetch {file.name} .*403") as failure:
        repo.fetch_into(file.name, 0, memoryview(bytearray(8)))
    assert cdn.resolved == [file.name] and "epoch" not in str(failure.value)


def test_a_worker_goes_back_to_the_hub_after_a_failure(hub, tmp_path, monkeypatch):
    listing = ModelInfo(find_model(NAME), False).listing()
    key = "model.layers.2.mlp.up_proj.weight"
    answers = [(400, b"")]
    hub.gateway.before = lambda _: answers.pop() if answers else None
    monkeypatch.setattr("workers.formats.source_reader.RELAYED_S", 0)
    with open_pool(Resources(workers=1, address=None)) as pool:
        pool.serve(listing)
    with closing(FileServer("127.0.0.1", files=pool.files)) as server:
        files = SourceReader(listing, FileClient(server.address), tmp_path)
        assert torch.equal(*(files.checkpoint().read(key) for _ in range(2)))
    assert files.read_bytes == dict.fromkeys(("driver", "hub"), listing.stored[key].nbytes)
