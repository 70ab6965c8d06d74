"""How long the command takes to refuse an input past each of its limits, under a memory cap.

    python -m scripts.benchmarks.limits ['GLOB' ...]

Each case is a whole `shardline quantize` or `plan` of a tiny model, with the real limits. It passes
if the status is 2 and the message has the expected words. Any other outcome makes the status 1.
"""

import argparse
import gzip
import json
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import feather, parquet
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from scripts.benchmarks.measure import MIB
from scripts.tiny import save_tiny

CAP = 3 << 30
PLAIN = ["--method", "rtn"]
DEEP = "[" * 100_000 + "]" * 100_000
LOOP = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
CHAT = json.dumps({"messages": [{"role": "user", "content": "a"}]})
ALIASES = "a0: &a0 x\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12)
)

# A case makes its input in or beside the model's folder, and returns the flags that name it.
Case = Callable[[Path], list[Any]]


def flags(*words: object) -> Case:
    return lambda _: [*PLAIN, *words]


def compressed(name: str, head: str, unit: str, mebibytes: int, flag: str = "--data") -> Case:
    """A gzip file of `head`, and then of `unit` again and again."""

    def make(model: Path) -> list[Any]:
        member = gzip.compress((unit * (MIB // len(unit))).encode())
        (file := model.with_name(name)).write_bytes(
            gzip.compress(head.encode()) + member * mebibytes
        )
        return [flag, file]

    return make


def table(name: str, columns: Callable[[], dict[str, Any]]) -> Case:
    def make(model: Path) -> list[Any]:
        write = parquet.write_table if name.endswith("parquet") else feather.write_feather
        write(pyarrow.table(columns()), model.with_name(name), compression="zstd")
        return ["--data", model.with_name(name)]

    return make


def model_file(name: str, text: str) -> Case:
    def make(model: Path) -> list[Any]:
        (model / name).write_text(text)
        return PLAIN

    return make


def config(**settings: Any) -> Case:
    def make(model: Path) -> list[Any]:
        before = json.loads((model / "config.json").read_text())
        return model_file("config.json", json.dumps(before | settings))(model)

    return make


def template(text: str) -> Case:
    def make(model: Path) -> list[Any]:
        (model / "chat_template.jinja").write_text(text)
        model.with_name("a.jsonl").write_text(CHAT)
        return ["--data", model.with_name("a.jsonl")]

    return make


def deep_header(model: Path) -> list[Any]:
    header = f'{{"a": {DEEP}}}'.encode()
    (model / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    return PLAIN


# Each case, and words of its refusal.
CASES: dict[str, tuple[Case, str]] = {
    "threads": (flags("--threads", 100_000), "1024"),
    "workers": (flags("--workers", 4000), "memory"),
    "nodes": (flags("--gpu", "h100", "--nodes", 10_000_000), "512"),
    "samples": (flags("--samples", 10**9), "1048576"),
    "seq-len": (flags("--seq-len", 10**9), "16777216"),
    "tune": (flags("--tune", 10**9), "100000"),
    "long-line": (compressed("a.jsonl.gz", '{"text": "', "a", 8192), "a.jsonl.gz"),
    "blank-lines": (compressed("a.jsonl.gz", "", "\n", 8192), "limit"),
    "empty-rows": (compressed("a.jsonl.gz", "", '{"text": ""}\n', 8192), "limit"),
    "repeated-headers": (compressed("a.csv.gz", "id,text\n1,a\n", "id,text\n", 8192), "limit"),
    "endless-cell": (compressed("a.csv.gz", 'id,text\n1,"', "a\n", 8192), "a.csv.gz"),
    "endless-row": (compressed("a.json.gz", '[\n{"text": "a", "b": [\n', "0,\n", 8192), "limit"),
    "deep-row": (compressed("a.jsonl.gz", f'{{"messages": {DEEP}}}\n', "\n", 0), "a.jsonl.gz"),
    "parquet": (table("a.parquet", lambda: {"text": ["a" * (1024 * MIB)]}), "limit"),
    "arrow": (table("a.arrow", lambda: {"text": ["a" * (1024 * MIB)]}), "limit"),
    "template-loop": (template(LOOP), "limit"),
    "template-memory": (template("{{ 'a'.center(messages | length * 10 ** 10) }}"), "limit"),
    "recipe-size": (compressed("a.yaml", "", "# a\n", 8192, "--recipe"), "limit"),
    "recipe-aliases": (compressed("a.yaml", ALIASES, "\n", 0, "--recipe"), "50,000"),
    "pattern-backtracks": (flags("--ignore", r"re:(.|.|.)*\d\d\d\d"), "limit"),
    "pattern-unrolls": (flags("--ignore", "re:(a{9999}){9999}"), "limit"),
    "card-depth": (model_file("README.md", f"---\ntags: {DEEP}\n---\n"), "README.md"),
    "card-aliases": (model_file("README.md", f"---\n{ALIASES}---\n"), "README.md"),
    "million-layers": (config(num_hidden_layers=10**6), "num_hidden_layers"),
    "thousand-layers": (config(num_hidden_layers=1000), "calls for more"),
    "experts": (config(num_local_experts=10**6), "num_local_experts"),
    "labels": (config(num_labels=10**7), "num_labels"),
    "width": (config(head_dim=10**10), "calls for a weight"),
    "config-values": (config(notes=[0] * 2_000_000), "limit"),
    "config-depth": (model_file("config.json", f'{{"a": {DEEP}}}'), "config.json"),
    "header-depth": (deep_header, "model.safetensors"),
}


def refusal(case: Case, source: Path, work: Path) -> tuple[int, str, float]:
    """Run one case on a copy of `source`, and return its status, its message and its seconds."""
    model = shutil.copytree(source, work / "model")
    given = case(model)
    action = ["plan", model] if "--nodes" in given else ["quantize", model, "--out", work / "out"]
    command = [sys.executable, "-m", "orchestrator", *action, "--group-size", 32, *given]
    started = time.perf_counter()
    done = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        timeout=120,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP)),
    )
    return done.returncode, done.stderr.strip(), time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=["*"], help=f"globs of: {' '.join(CASES)}")
    globs = parser.parse_args().cases
    names = [name for name in CASES if any(fnmatch(name, glob) for glob in globs)]
    if not names:
        parser.error("no case matches")
    failed = 0
    with tempfile.TemporaryDirectory(prefix="limits-") as folder:
        source = save_tiny("llama", Path(folder, "source"))
        words = Tokenizer(models.WordLevel({"?": 0}, "?"))
        PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(source)
        for name in names:
            case, expected = CASES[name]
            status, message, seconds = refusal(case, source, Path(folder, name))
            is_refused = status == 2 and expected in message
            failed += not is_refused
            verdict = "refused" if is_refused else f"WRONG, status {status}"
            print(f"{name} | {verdict} | {seconds:.1f} s | {message[-160:]}", flush=True)
    print(f"{len(names) - failed} of {len(names)} were refused")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
