"""The command that serves an export."""

import shlex
from typing import Any


def serving_command(report: dict[str, Any], folder: str) -> str | None:
    """None if the report says that no tensor-parallel size fits."""
    sizes = report.get("serve_tp", [1])
    if not sizes:
        return None
    words = ["vllm", "serve", folder]
    if min(sizes) > 1:
        words += ["--tensor-parallel-size", str(min(sizes))]
    if report.get("trust_remote_code"):
        words.append("--trust-remote-code")
    return shlex.join(words)
