"""Whether a plan's statistics can be kept to the tokens that count."""

from orchestrator.data.samples import Samples
from orchestrator.planning.plan import Plan
from workers.errors import InputError, some


def refuse_unmasked(plan: Plan, samples: Samples) -> None:
    """A mask cannot be laid over an input whose rows are not the micro-batch's tokens."""
    if samples.masks is None or not plan.recipe.calibrator:
        return
    by_token = plan.model_info.traits.by_token
    names = [projection.name for block in plan.blocks for projection in block.projections]
    names += [fold.watched for block in plan.blocks for fold in block.folds]
    # An expert that is a module of its own gets the tokens routed to it, which may be all.
    if others := [
        name for name in dict.fromkeys(names) if name not in by_token or ".experts." in name
    ]:
        raise InputError(
            f"--assistant-only cannot tell which tokens reach {some(others)}, as their input has "
            "no row for each token; leave the flag out, or keep them dense with --ignore"
        )
