"""The Python names and the flags of the first release. These lists may grow, but never shrink."""

import importlib

import pytest
import typer

from orchestrator.cli import app

NAMES = {
    "orchestrator": """BlockError InputError RunError ShardedModel doctor evaluate plan_job quantize
        verify""",
    "orchestrator.data.rows": "Mix Source",
    "orchestrator.page": "render_page",
    "orchestrator.recipe": "Group Patterns Recipe Scheme load_recipe ready_recipes",
    "workers.errors": "InputError OutOfMemory RunError SnapshotLost WorkerCrashed WorkerLost",
    "workers.offload": """align_module_device align_modules delete_from_weights_map
        delete_offload_module delete_offload_parameter disable_hf_hook disable_offloading
        get_execution_device get_offloaded_device has_offloaded_params is_module_offloaded
        offload_to_weights_map offloaded_dispatch offloaded_state_dict register_offload_module
        register_offload_parameter remove_dispatch update_offload_parameter
        update_parameter_data""",
}
_SHARED = """--data=rows.jsonl --column=text --data-config=en --split=train --revision=main
    --samples=8 --seq-len=64 --no-shuffle --batch-tokens=128 --workers=2 --threads=1
    --device-memory=1GiB --host-memory=2GiB --scratch-dir=scratch --address=auto --wait=1.5
    --hang-timeout=2.5 --dtype=float32 --trust-remote-code --quiet"""
_QUANTIZE = f"""{_SHARED} --out=out --data=more.jsonl --pack --recipe=w4a16 --scheme=W4A16
    --group-size=-1 --method=gptq --smoothing=awq --observer=mse --kv-cache=fp8 --target-bits=4.5
    --sparsity=2:4 --pruning=wanda --sparse-format=sparse-bitmask --ignore=lm_head --ignore=gate
    --schedule=pipeline --seed=1 --eval-data=held.jsonl --eval-samples=4 --max-restarts=3
    --serve-tp=2 --max-blocks=1 --no-compress --overwrite"""
COMMANDS = {
    "quantize": f"model {_QUANTIZE}",
    "plan": f"model {_QUANTIZE} --gpu=h100 --nodes=2 --link=10GB --json",
    "eval": f"original checkpoint {_SHARED} --data=more.jsonl --json",
    "verify": "folder --json",
    "doctor": "--address=auto --scratch-dir=scratch --wait=1.5 --json",
}


@pytest.mark.parametrize("home", NAMES)
def test_the_released_names_import(home):
    module = importlib.import_module(home)
    assert [name for name in NAMES[home].split() if not hasattr(module, name)] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_the_released_flags_parse_and_keep_their_values(name):
    command, words = typer.main.get_command(app).commands[name], COMMANDS[name].split()
    parsed = command.make_context(name, list(words)).params  # the command itself is not run
    values = {flag: parsed[each.name] for each in command.params for flag in each.opts}
    for flag, _, given in (word.partition("=") for word in words if word.startswith("--")):
        found = values[flag] if isinstance(values[flag], list | tuple) else [values[flag]]
        assert (given or "True") in map(str, found), flag
