"""A new step takes one file of its own, and a line in `planner.py`."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest
import torch

from orchestrator import verify
from scripts.readback import decode, load, read_tensors
from workers.compress.inputs import Needs
from workers.steps.step import Step, StepPlan

ROOT = Path(__file__).parents[3]


class InputEnergyPlan(StepPlan):
    setting = "input_energy"

    def steps_for(self, block):
        return [InputEnergyStep(block)] if block.plan.index != 1 else []


class InputEnergyStep(Step):
    """Stores each channel's mean square at the input of the block's query projection."""

    def __init__(self, block):
        super().__init__(block)
        self._name = f"{block.plan.name}.self_attn.q_proj"
        self._key = f"{block.plan.name}.input_energy"

    @property
    def inputs(self):
        return {self._name: Needs(ranges=True)}

    def apply(self, observed):
        columns = self.block.module.self_attn.q_proj.in_features
        statistics = observed.of(self._name, columns)
        statistics.gather_ranges(self.block.group)
        self.block.tensors[self._key] = statistics.ranges.squares / statistics.ranges.tokens

    def restore(self, committed):
        self.block.tensors[self._key] = committed.tensor(self._key)


def input_energies(model, rows, blocks):
    """The same figures from stock transformers, one unpadded row at a time."""
    seen = {model.model.layers[at].self_attn.q_proj: [] for at in blocks}
    for projection in seen:
        projection.register_forward_pre_hook(lambda module, args: seen[module].append(args[0][0]))
    with torch.no_grad():
        for row in rows:
            model(torch.tensor([row]), use_cache=False)
    return {
        f"model.layers.{at}.input_energy": torch.cat(inputs).square().mean(0)
        for at, inputs in zip(blocks, seen.values(), strict=True)
    }


@pytest.mark.parametrize("schedule", ["pipeline", "sequential"])
def test_a_new_step_observes_an_input_and_writes_into_the_export(
    run, tiny, rows, monkeypatch, schedule
):
    monkeypatch.setattr("orchestrator.planner.plan_steps", lambda *_: [InputEnergyPlan()])
    out, _ = run(tiny(), schedule=schedule, batch_tokens=128)
    model = load(tiny())
    if schedule == "sequential":  # its blocks get what the rounded ones before them give
        model.load_state_dict(decode(out), strict=False)
    written = {key: value for key, value in read_tensors(out).items() if "energy" in key}
    torch.testing.assert_close(written, input_energies(model, rows, [0, 2, 3]), rtol=1e-4, atol=0)
    assert verify(out)["checksums"]


def imported_by(path):
    """Each name that a file imports, in full, wherever the statement stands."""
    package = ".".join(path.parent.relative_to(ROOT).parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))


def test_only_the_list_of_steps_imports_the_cache_step():
    importers = [
        path.relative_to(ROOT).as_posix()
        for folder in ("orchestrator", "workers", "scripts", "examples")
        for path in (ROOT / folder).rglob("*.py")
        if "workers.steps.cache_scales" in imported_by(path)
    ]
    assert importers == ["orchestrator/planner.py"]
