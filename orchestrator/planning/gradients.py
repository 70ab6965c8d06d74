"""Whether a model can take the steps that need gradients."""

from orchestrator.planning.plan import Plan
from workers.errors import InputError


def refuse_without_gradients(plan: Plan) -> None:
    recipe = plan.recipe
    model_info = plan.model_info
    name = type(model_info.model).__name__
    if flag := "--guided" if recipe.guided else recipe.tune and "--tune":
        if not any(target.solver.is_gptq for target in plan.targets):
            raise InputError(f"{flag} improves on GPTQ, and the recipe gives it none of this model")
        if obstacle := model_info.backward_obstacle:
            raise InputError(
                f"{flag} needs a backward, and the blocks of {name} have none ({obstacle}); "
                "leave it out"
            )
    if recipe.guided and not model_info.model.can_generate():
        raise InputError(f"--guided starts from a language-model head, and {name} has none")


def probe_notices(plan: Plan) -> list[str]:
    if plan.recipe.target_bits is None or plan.model_info.backward_obstacle is None:
        return []
    return [
        f"the blocks of {type(plan.model_info.model).__name__} have no backward, so target_bits "
        "rounds each layer in turn and runs a few tokens, which is slower and noisier"
    ]
