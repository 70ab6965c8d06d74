"""The page, the closing summary and the log."""

import random
import re
import shlex
import signal
from html.parser import HTMLParser
from pathlib import Path

import pytest

from orchestrator.page import render_page
from orchestrator.progress import Progress
from orchestrator.report.summary import closing_summary

TOKEN = "hf_" + "s3cret" * 6
PHASES = ("load", "wait", "forward", "statistics", "solve", "write")
LOSS = {
    "kl": 0.0625,
    "perplexity": 11.0,
    "original_perplexity": 10.0,
    "top_token_agreement": 0.9,
    "tokens": 4096,
}


def invented(blocks=2, experts=4, workers=2, spans=12, name="q_proj"):
    draw = random.Random(0)
    stems = [(f"self_attn.{name}", None)] + [
        (f"mlp.experts.{at}.{part}", at)
        for at in range(experts)
        for part in ("up_proj", "down_proj")
    ]
    return {
        "model": name,
        "source_bytes": 4 << 30,
        "output_bytes": 1 << 30,
        "seconds": {"calibrate": 80, "total": 90},
        "recipe": {"scheme": "W4A16", "method": "gptq", "ignore": [name]},
        "notices": [name],
        "restarts": [name],
        "modules": [
            {"name": f"model.layers.{block}.{stem}", "block": block, "expert": expert}
            | {"error": (block + 1) / 100 + (expert or 0) / 1000, "method": "gptq"}
            for block in range(blocks)
            for stem, expert in stems
        ],
        "tokens_per_expert": {
            f"model.layers.{block}.{name}": [int(draw.expovariate(0.002)) for _ in range(experts)]
            for block in range(blocks)
        },
        "workers": [
            {"rank": rank, "node": f"{name}-{rank // 8}", "device": name}
            | {"spans": [[(*PHASES, name)[at % 7], 1e9 + at, 1e9 + at + 1] for at in range(spans)]}
            for rank in range(workers)
        ],
    }


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(render_page(report))

    def handle_starttag(self, name, attributes):
        self.tags.append((name, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def test_the_page_shows_the_report_s_figures():
    report = invented() | {"evaluation": LOSS, "tokens_per_expert": {"moe": [0, 7, 1200, 3]}}
    page = Page(report)
    assert {"1.0 GiB", "25% of 4.0 GiB", "0.06250", "from 10.000, +10.0%"} <= set(page.texts)
    assert {"1.00", "1.15", "2.00", "2.15", "mlp.experts.*"} <= set(page.texts)
    assert {"expert 2: 1,200 tokens", "0 7 1200 3", "worker 1", "solving 17%"} <= set(page.texts)
    # Loading takes the first and the eighth of twelve seconds.
    assert ("path", {"d": "M0 .5m0 0h333m2000 0h334", "class": "p0"}) in page.tags


def test_names_stay_text_and_nothing_is_fetched():
    name = '"></title></svg><script src=//x>alert(1)</script><img onerror=x>'
    page, plain = Page(invented(name=name)), Page(invented())
    assert name in page.texts
    assert [(n, set(a)) for n, a in page.tags] == [(n, set(a)) for n, a in plain.tags]
    assert not re.search(r"<script|src=|href=|url\(|@import", render_page(invented()))


def test_a_report_with_little_in_it_still_has_a_page():
    report = invented(experts=0) | {"workers": [{"rank": 0, "seconds": {"load": 1}}]}
    report["modules"][0]["error"], report["modules"][1]["error"] = 0.0, float("nan")
    texts = Page(report | {"model": f"a\udcff {TOKEN}"}).texts
    assert {"not measured", "loading 100%", "a\\udcff [hidden]"} <= set(texts)
    assert "Tokens per expert" not in texts


def test_the_page_of_a_very_large_run_is_small():
    page = render_page(invented(blocks=61, experts=256, workers=128, spans=600))
    assert len(page) < 700_000 and page.count("<svg") == 61 + 128


def test_the_summary_gives_a_line_that_serves_the_model():
    summary = closing_summary(invented() | {"serve_tp": [2, 4], "evaluation": LOSS}, "my out")
    assert summary.startswith("wrote my out: 4.0 GiB to 1.0 GiB (25%) in 1 min 30 s")
    assert "KL 0.06250" in summary
    (line,) = re.findall("vllm .*", summary)
    assert shlex.split(line) == ["vllm", "serve", "my out", "--tensor-parallel-size", "2"]
    assert "vllm" not in closing_summary(invented() | {"serve_tp": []}, "out")


def test_the_log_holds_what_was_said_but_no_row_and_no_secret(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "a-cluster-s3cret")
    progress, log = Progress(quiet=True), tmp_path / "run.log"
    progress.say("before")
    with pytest.raises(KeyError), progress.log_to(log):
        progress.show("a row")
        progress.notice(f"{TOKEN} a-cluster-s3cret https://me:s3cret@host/?token=s3cret-too")
        with progress.blocks("quantized", 1) as advance:
            advance()
        raise KeyError(TOKEN)
    text = log.read_text()
    assert all(re.match(r"\d{4}-\d\d-\d\dT[\d:+-]+ ", line) for line in text.splitlines())
    assert all(each in text for each in (" before\n", "block 1/1", "KeyError: '[hidden]'"))
    assert "a row" not in text and "s3cret" not in text + progress.notices[0]
    assert capsys.readouterr().err == ""


def test_the_log_survives_a_kill_and_no_escape_code_reaches_a_pipe(tmp_path, python):
    code = """
import os, sys
from orchestrator.progress import Progress
progress = Progress(False)
with progress.log_to(sys.argv[1]), progress.blocks("quantized", 2) as advance:
    progress.say("a \\x1b[2J name")
    advance()
    os.kill(os.getpid(), 9)
"""
    log = tmp_path / "run.log"
    log.write_text("an earlier run\n")
    process = python("-c", code, log, env={"FORCE_COLOR": "1"})
    errors = process.communicate()[1]
    assert process.returncode == -signal.SIGKILL
    for text in (errors, log.read_text()):
        assert "quantized block 1/2" in text and "\x1b" not in text
    assert log.read_text().startswith("an earlier run\n")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_costs_the_log_and_not_the_run(capsys):
    progress = Progress(quiet=False)
    with progress.log_to(Path("/dev/full")):
        progress.say("one")
        progress.say("two")
    shown = capsys.readouterr().err
    assert shown.count("cannot write the log") == 1 and shown.endswith("two\n")
