"""Check that stock transformers reads every export as `shardline eval` does, or raises.

    python -m scripts.sweep_readers ['FAMILY/RECIPE' ...] [--results FILE]

The cases are every family with the default recipe, and every ready recipe on a dense model and
three mixtures of experts. Arguments choose among them, and may hold wildcards. Each outcome is
added to the results file, and the cases in that file are not run again. The script prints the
counts by cause, and exits with 1 if any export loads wrong.
"""

import argparse
import json
import re
import sys
import tempfile
import warnings
from collections import defaultdict
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from orchestrator import InputError, evaluate, quantize
from scripts.readback import WrongExport, distance
from scripts.sweep_families import FAMILIES
from scripts.tiny import save_tiny, token_rows
from workers import load_offloaded

RIGHT = "right"
RAISES = "raises"
WRONG = "WRONG"
NOT_JUDGED = "not judged"
ROWS = token_rows([32] * 4)
RECIPES = sorted(path.stem for path in Path(__file__).parents[1].glob("configs/recipes/*.yaml"))
MODELS = ("llama", "qwen3_moe", "granitemoe", "gpt_oss")
CASES = [f"{family}/default" for family in FAMILIES]
CASES += [f"{family}/{recipe}" for family in MODELS for recipe in RECIPES]


def judge(export: Path, source: Path) -> tuple[str, str]:
    """Opens the export with a plain `from_pretrained`. Returns the outcome and its cause."""
    config = json.loads((export / "config.json").read_text())
    try:
        model = _load(export)
    except Exception as error:
        if "load_offloaded" not in str(error):
            return RAISES, f"with no advice: {error!r:.100}"
        if not _log_probabilities(load_offloaded(export, "cpu")).isfinite().all():
            return WRONG, "load_offloaded does not run it"
        return RAISES, _cause(config["transformers_weights"])
    try:
        found = _log_probabilities(model)
    except Exception as error:
        return RAISES, f"at the first forward: {error!r:.100}"
    try:
        _compare_weights(model, export)
    except WrongExport as error:
        return WRONG, str(error)
    expected = _log_probabilities(_load(source))
    kl = float((expected.exp() * (expected - found)).sum(-1).mean())
    dtype = str(model.dtype).removeprefix("torch.")  # rounded inputs make much of this difference
    said = evaluate(source, export, ROWS, dtype=dtype, threads=1, quiet=True)["kl"]
    if abs(kl - said) <= 0.25 * said + 1e-3:
        return RIGHT, ""
    groups = config.get("quantization_config", {}).get("config_groups", {}).values()
    has_experts = any(".experts." in name for name, _ in model.named_parameters())
    if kl < said and has_experts and any(group["input_activations"] for group in groups):
        return RIGHT, "it loses less than eval says, as it does not round the experts' inputs"
    return WRONG, f"its KL is {kl:.4f}, and eval says {said:.4f}"


def _load(folder: Path) -> Any:
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return transformers.AutoModelForCausalLM.from_pretrained(folder)
    return getattr(transformers, config["architectures"][0]).from_pretrained(folder)


@torch.no_grad()
def _log_probabilities(model: Any) -> torch.Tensor:
    ids = torch.tensor(ROWS)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        output = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
    return output.logits[:, :-1].float().log_softmax(-1)


def _compare_weights(model: Any, export: Path) -> None:
    """A small random model may hide a wrong tensor in its KL, so each is compared too."""
    ours = load_offloaded(export, "cpu").state_dict()
    for name, value in model.named_parameters():
        if name in ours and not distance(value.detach(), ours[name].to("cpu")) < 0.02:
            raise WrongExport(f"{name} differs from what load_offloaded reads")


def _cause(refusal: str) -> str:
    problem = refusal.partition(": ")[2].partition(". To run")[0]
    return re.sub(
        r"\S+\.\d+\.\S+", lambda n: "experts" if "experts" in n[0] else "a tensor", problem
    )


def try_case(case: str) -> tuple[str, str]:
    """Exports a tiny random model as `FAMILY/RECIPE` says, and judges the export."""
    family, recipe = case.split("/")
    with tempfile.TemporaryDirectory() as name:
        source, out = Path(name) / "source", Path(name) / "out"
        options: dict[str, Any] = {"group_size": 16}
        settings: dict[str, Any] = {}
        if recipe != "default":  # wide enough for every recipe's own groups and blocks
            options = {"recipe": recipe}
            settings = {"layers": 1, "hidden_size": 128, "head_dim": 64, "dtype": torch.bfloat16}
            settings |= {"moe_intermediate_size": 128} if family == "qwen3_moe" else {}
        try:
            if (
                not _log_probabilities(_load(save_tiny(family, source, **settings)))
                .isfinite()
                .all()
            ):
                return NOT_JUDGED, "no tiny config"
        except Exception:
            return NOT_JUDGED, "no tiny config"
        try:
            report = quantize(
                source, out, ROWS, samples=len(ROWS), threads=1, quiet=True, **options
            )
        except InputError as error:
            return NOT_JUDGED, f"the job is refused: {error!s:.120}".replace(str(source), "it")
        outcome, cause = judge(out, source)
        if outcome != WRONG and report["loads_in_transformers"] != (outcome == RIGHT):
            return WRONG, f"the report says otherwise: {outcome}, {cause}"
        return outcome, cause


def summary(results: dict[str, tuple[str, str]]) -> str:
    """A Markdown table of the cases by outcome and cause."""
    cases = defaultdict(list)
    for case, result in results.items():
        cases[result].append(case)
    lines = ["| Outcome | Cause | Exports | Cases |", "|---|---|---|---|"]
    for (outcome, cause), names in sorted(cases.items()):
        listed = "" if (outcome, cause) == (RIGHT, "") else " ".join(names)
        lines.append(f"| {outcome} | {cause} | {len(names)} | {listed} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--results", type=Path, default=Path("sweep-readers.jsonl"))
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    args.results.touch()
    done = map(json.loads, args.results.read_text().splitlines())
    results = {case: (outcome, cause) for case, outcome, cause in done}
    for case in (case for pattern in args.patterns for case in CASES if fnmatch(case, pattern)):
        if case not in results:
            try:
                results[case] = try_case(case)
            except Exception as error:  # Shardline itself has failed, and the other cases go on
                results[case] = WRONG, f"{error!r:.300}"
            print(case, *results[case], sep=" | ", flush=True)
            with args.results.open("a") as file:
                print(json.dumps([case, *results[case]]), file=file)
    print(summary(results))
    sys.exit(any(outcome == WRONG for outcome, _ in results.values()))


if __name__ == "__main__":
    main()
