"""The `shardline` command. Heavy imports wait until a subcommand needs them."""

import gc
import json
import os
import signal
import sys
from typing import Annotated, Any

import typer
from typer import Argument, Option

from workers.errors import InputError, RunError

app = typer.Typer(
    help="Calibrate and compress models that fit no single device.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Text = str | None
Number = int | None
Data = Annotated[Text, Option(metavar="SOURCE", help="A JSON Lines file of rows.")]
SeqLen = Annotated[Number, Option(help="Tokens kept of each row. [default: 2048]")]
BatchTokens = Annotated[Number, Option(help="Tokens in a micro-batch.")]
Workers = Annotated[Number, Option(help="[default: one per GPU, else one]")]
Threads = Annotated[Number, Option(help="Per worker. [default: the cores, shared]")]
DeviceMemory = Annotated[Text, Option(metavar="SIZE", help="Budget per worker, such as 20GiB.")]
HostMemory = Annotated[Text, Option(metavar="SIZE", help="Budget per worker; the rest spills.")]
ScratchDir = Annotated[Text, Option(metavar="DIR", help="Where activations spill.")]
DType = Annotated[Text, Option(help="Compute type: float32, bfloat16 or float16.")]
Trust = Annotated[bool, Option("--trust-remote-code", help="Run the model's own Python code.")]
Quiet = Annotated[bool, Option("--quiet", help="Print no progress.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


@app.command()
def quantize(
    model: Annotated[str, Argument(help="A folder, or a model on the Hub.")],
    out: Annotated[str, Option(metavar="DIR", help="Where the export goes.")],
    data: Data = None,
    recipe: Annotated[
        Text, Option(metavar="FILE", help="A YAML recipe; flags override it.")
    ] = None,
    scheme: Annotated[Text, Option(help="W4A16 (default), W4A16_ASYM, W8A16, FP8_DYNAMIC.")] = None,
    group_size: Annotated[Number, Option(help="-1: one scale per row. [default: 128]")] = None,
    method: Annotated[Text, Option(help="gptq (default), or rtn, which needs no data.")] = None,
    ignore: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Keep these dense; repeatable.")
    ] = None,
    schedule: Annotated[Text, Option(help="sequential (default, least loss) or pipeline.")] = None,
    samples: Annotated[Number, Option(help="Rows to calibrate on. [default: 512]")] = None,
    seq_len: SeqLen = None,
    no_shuffle: Annotated[bool, Option("--no-shuffle", help="Take the first rows.")] = False,
    seed: Annotated[Number, Option(help="For the draw of rows. [default: 0]")] = None,
    batch_tokens: BatchTokens = None,
    eval_data: Annotated[Text, Option(metavar="SOURCE", help="Measure the loss on these.")] = None,
    eval_samples: Annotated[Number, Option(help="Rows of --eval-data. [default: 16]")] = None,
    workers: Workers = None,
    threads: Threads = None,
    device_memory: DeviceMemory = None,
    host_memory: HostMemory = None,
    scratch_dir: ScratchDir = None,
    max_blocks: Annotated[Number, Option(help="Stop after this many; a rerun goes on.")] = None,
    no_compress: Annotated[bool, Option("--no-compress", help="Store weights unpacked.")] = False,
    dtype: DType = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace what is in DIR.")] = False,
    trust_remote_code: Trust = False,
    quiet: Quiet = False,
) -> None:
    """Quantize MODEL into the compressed-tensors format. The same command again resumes."""
    options = dict(locals())
    from orchestrator.job import quantize as run

    run(**options)


@app.command("eval")
def evaluate(
    original: Annotated[str, Argument(help="A folder, or a model on the Hub.")],
    checkpoint: Annotated[str, Argument(help="A compressed version of it.")],
    data: Annotated[str, Option(metavar="SOURCE", help="A JSON Lines file of rows.")],
    samples: Annotated[Number, Option(help="The first rows to use. [default: 16]")] = None,
    seq_len: SeqLen = None,
    no_shuffle: Annotated[bool, Option("--no-shuffle", help="Always so here.")] = True,
    batch_tokens: BatchTokens = None,
    workers: Workers = None,
    threads: Threads = None,
    device_memory: DeviceMemory = None,
    host_memory: HostMemory = None,
    scratch_dir: ScratchDir = None,
    dtype: DType = None,
    trust_remote_code: Trust = False,
    quiet: Quiet = False,
    as_json: Json = False,
) -> None:
    """Perplexity, KL and top-token agreement of CHECKPOINT against ORIGINAL."""
    options = {name: value for name, value in locals().items() if name != "as_json"}
    from orchestrator.evaluation import evaluate as run
    from orchestrator.progress import describe_loss

    figures = run(**options)
    _show(figures, as_json, describe_loss(figures))


@app.command()
def verify(folder: Annotated[str, Argument(metavar="DIR")], as_json: Json = False) -> None:
    """Read an export back: its checksums, index, config and scales."""
    from orchestrator.export.verify import verify as run

    result = run(folder)
    checked = "checksums match" if result["checksums"] else "no report, so no checksums"
    text = "{tensors} tensors in {shards} shards, {quantized} matrices quantized".format(**result)
    _show(result, as_json, f"{folder} is sound: {text}; {checked}")


def _show(result: dict[str, Any], as_json: bool, text: str) -> None:
    print(json.dumps(result, indent=2) if as_json else text)


def main() -> None:
    from workers.memory import keep_freed_memory

    keep_freed_memory()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="shardline")
    except (InputError, RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except SystemExit as stop:
        if stop.code not in (130, signal.SIGTERM):  # typer's answer to Ctrl-C, and Ray's to SIGTERM
            raise
        print("interrupted; the same command resumes", file=sys.stderr)
        sys.exit(1)
    finally:
        gc.freeze()  # or the interpreter spends a second collecting torch's objects as it exits
