"""The closing summary and the log."""

import re
import shlex
import signal
from pathlib import Path

import pytest

from orchestrator.base.progress import Progress
from orchestrator.report.summary import closing_summary

TOKEN = "hf_" + "s3cret" * 6
LOSS = {
    "kl": 0.0625,
    "perplexity": 11.0,
    "original_perplexity": 10.0,
    "top_token_agreement": 0.9,
    "tokens": 4096,
}
REPORT = {"source_bytes": 4 << 30, "output_bytes": 1 << 30, "seconds": {"total": 90}}


def test_the_summary_gives_a_line_that_serves_the_model():
    summary = closing_summary(REPORT | {"serve_tp": [2, 4], "evaluation": LOSS}, "my out")
    assert summary.startswith("wrote my out: 4.0 GiB to 1.0 GiB (25%) in 1 min 30 s")
    assert "KL 0.06250" in summary
    (line,) = re.findall("vllm .*", summary)
    assert shlex.split(line) == ["vllm", "serve", "my out", "--tensor-parallel-size", "2"]
    assert "vllm" not in closing_summary(REPORT | {"serve_tp": []}, "out")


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
    assert capsys.readouterr().err == f"warning: {progress.notices[0]}\n"  # even when quiet


def test_the_log_survives_a_kill_and_no_escape_code_reaches_a_pipe(tmp_path, python):
    code = """
import os, sys
from orchestrator.base.progress import Progress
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
