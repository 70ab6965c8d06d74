"""Refusing plans that no checkpoint format can store."""

from collections import defaultdict

from orchestrator.planning.plan import Plan, QuantTarget
from workers.compress.pruning import existing_mask, is_two_of_four
from workers.errors import Correctable, InputError, some

_GROUP_SIZES = (16, 32, 64, 128)
_UNDER_BITMASKS = ("dense", "int-quantized", "float-quantized", "naive-quantized")


def refuse_split_layers(targets: list[QuantTarget]) -> None:
    first: dict[str, QuantTarget] = {}
    for target in targets:
        other = first.setdefault(target.layer, target)
        if other.scheme != target.scheme:
            raise InputError(
                f"{other.name} and {target.name} are served as one layer, so they must have one "
                "scheme, but the recipe's groups give them two"
            )


def refuse_ragged(targets: list[QuantTarget]) -> None:
    ragged: dict[tuple[str, int], dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for target in targets:
        solver = target.solver
        runs = {
            "group size": solver.grid and solver.grid.group_size,
            "activations' group size": solver.inputs and solver.inputs.grid.group_size,
            "sparsity's run of": solver.pruning and (solver.pruning.pattern or (0, 0))[1],
        }
        for name, (_, columns) in target.matrices.items():
            for what, run in runs.items():
                if run and columns % run:
                    ragged[what, run][columns].append(name)
    for (what, run), by_width in ragged.items():
        widths = {columns for target in targets for _, columns in target.matrices.values()}
        fitting = [str(n) for n in _GROUP_SIZES if all(width % n == 0 for width in widths)]
        layers = "; ".join(f"{width} of {some(names, 2)}" for width, names in by_width.items())
        grids = (target.solver.grid for target in targets)
        kinds = {(g.kind, g.tile_rows) for g in grids if g and g.group_size == run}
        advice = "Leave those layers out with --ignore, or choose another scheme"
        flags: dict[str, object] = {}
        if what == "group size" and kinds != {("float", 1)}:
            by_row = ["-1 (one scale per row)"] if ("int", 1) in kinds else []
            advice = f"Sizes that fit: {', '.join(fitting + by_row) or 'none'}"
            if fitting or by_row:
                flags["--group-size"] = fitting[-1] if fitting else -1
        raise Correctable(
            f"the {what} {run} does not divide the input width {layers}. {advice}", flags
        )


def refuse_unmaskable(plan: Plan) -> None:
    recipe = plan.recipe
    if recipe.sparse_format is None:
        return
    if plan.storage != "packed":
        raise Correctable(
            f"{recipe.sparse_format} is a compressed format; drop --no-compress",
            {"--no-compress": False},
        )
    masked = [t for t in plan.targets if t.solver.pruning or recipe.sparsity is None]
    for target in masked:
        scheme = target.scheme
        if scheme and (scheme.format not in _UNDER_BITMASKS or not scheme.weights.symmetric):
            raise InputError(
                f"{recipe.sparse_format} needs each weight stored by itself and zero as zero, as "
                f"in W8A8, FP8 or no scheme, but {target.name} is "
                f"{scheme.format if scheme.weights.symmetric else 'asymmetric'}"
            )
    # One matrix is looked at now, and each of the others as it is written.
    key = next((f"{stem}.weight" for t in masked for stem in t.matrices), "")
    if recipe.sparsity is None and key in plan.model_info.checkpoint.tensors:
        weight = plan.model_info.checkpoint.read(key)
        fits = existing_mask(weight) is not None
        if not fits or (recipe.sparse_format == "sparse-24-bitmask" and not is_two_of_four(weight)):
            raise InputError(
                f"{key} is not sparse enough for {recipe.sparse_format}; set a sparsity"
            )
