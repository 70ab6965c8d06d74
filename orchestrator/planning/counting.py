"""Refusing calibration data from which a plan's statistics cannot be taken."""

from collections.abc import Iterator

from orchestrator.data.samples import Samples
from orchestrator.planning.plan import Plan
from orchestrator.planning.routed import top_k_of
from workers.errors import InputError, some
from workers.model.experts import find_experts

_LEAST_TOKENS = 8
_LEAST_FOR_A_CHOICE = 32  # for what is read off the data directly, with no damping to soften it
_CHANNELS_PER_TOKEN = 8
_TOKENS_PER_EXPERT = 8


def check_calibration_data(plan: Plan, samples: Samples, asked: int, seq_len: int) -> None:
    """Refuse data that a step cannot use, or that has far too few tokens for it.

    The floors are far below what gives a good result. They catch a wrong file, split or column, so
    they do not apply if the user has `asked` for so few rows of `seq_len` tokens.
    """
    # A mask cannot be laid over an input whose rows are not the micro-batch's tokens.
    if samples.masks is not None and plan.recipe.calibrator:
        watched = [mapping.watched for block in plan.blocks for mapping in block.mappings]
        if others := plan.inputs_not_by_token(watched):
            raise InputError(
                f"--assistant-only cannot tell which tokens reach {some(others)}, as their input "
                "has no row for each token; leave the flag out, or keep them dense with --ignore"
            )
    if plan.recipe.tune and len(samples.inputs) < 2:
        raise InputError(
            "--tune is judged on rows that it did not train on, so it needs two or more"
        )
    rows, tokens, counted = samples.distinct()
    for step, least, takes_all in _floors(plan):
        needed = max(least, (plan.model_info.hidden_size or 0) // _CHANNELS_PER_TOKEN)
        found = tokens if takes_all else counted
        is_asked_for = rows >= asked or asked <= min(len(samples.inputs), needed)
        if found < needed <= asked * seq_len and not is_asked_for:
            raise InputError(
                f"the data has only {found} tokens{' that count' * (found < tokens)} in {rows} "
                f"different rows, and {step} needs at least {needed} for this model; give more "
                f"data, or pass --samples {rows} to calibrate on so little"
            )


def _floors(plan: Plan) -> Iterator[tuple[str, int, bool]]:
    """Yield each step, the fewest tokens it accepts, and whether it ignores `--assistant-only`."""
    recipe = plan.recipe
    if recipe.prune_experts:
        model = plan.model_info.model
        experts = max((spec.count for spec in find_experts(model, "")), default=0)
        top_k = top_k_of(model.config.get_text_config()) or 1
        least = max(_LEAST_FOR_A_CHOICE, _TOKENS_PER_EXPERT * experts // top_k)
        yield "choosing experts", least, True
    if recipe.kv_cache:
        yield "measuring the cache's static scales", _LEAST_FOR_A_CHOICE, True
    if any(each.quantizes and each.has_static_inputs for each in recipe.precisions):
        yield "measuring static scales", _LEAST_FOR_A_CHOICE, False
    if recipe.target_bits:
        yield "choosing bits", _LEAST_FOR_A_CHOICE, False
    if step := recipe.model_copy(update={"kv_cache": None}).calibrator:
        yield step, _LEAST_TOKENS, False
