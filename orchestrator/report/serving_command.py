"""The command that serves an export."""

import shlex
from typing import Any


def serving_command(report: dict[str, Any], folder: str) -> str | None:
    """Return the `vllm serve` line, or None if vLLM cannot load the export at any size."""
    sizes = report.get("serve_tp", [1])
    setup = report.get("serving", {})  # older reports have only the sizes
    if not sizes or setup is None:
        return None
    words = ["vllm", "serve", folder]
    if (size := setup.get("tensor_parallel", min(sizes))) > 1:
        words += ["--tensor-parallel-size", str(size)]
    if (stages := setup.get("pipeline_parallel", 1)) > 1:
        words += ["--pipeline-parallel-size", str(stages)]
    if setup.get("expert_parallel"):
        words.append("--enable-expert-parallel")
    if backend := setup.get("moe_backend"):
        words += ["--moe-backend", backend]
    if report.get("trust_remote_code"):
        words.append("--trust-remote-code")
    return shlex.join(words)


def serving_hardware(report: dict[str, Any]) -> str | None:
    """Name the GPUs that the serve line is for, such as `8 x H100`."""
    if not (setup := report.get("serving")):
        return None
    count = setup["tensor_parallel"] * setup["pipeline_parallel"]
    assumed = " (assumed; --serve-on names another GPU)" if setup["gpu_is_assumed"] else ""
    return f"{count} x {setup['gpu'].upper()}{assumed}"
