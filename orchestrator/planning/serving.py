"""The tensor-parallel sizes at which vLLM can serve an export."""

import math
from collections.abc import Callable

from orchestrator.planning.plan import Plan
from workers.compress.solver import SolverSettings
from workers.errors import InputError

_LARGEST = 64
# vLLM's row-parallel layers: it splits their input columns, which can cut through a group.
_SPLIT_BY_INPUT = frozenset(
    "o_proj out_proj down_proj dense dense_4h_to_h fc2 fc_out c_proj w2 wo output_linear".split()  # noqa: SIM905
)
_SPLIT_BY_OUTPUT = frozenset(("gate_proj", "up_proj", "gate_up_proj", "w1", "w3", "fc1"))


def serving_sizes(plan: Plan) -> list[int]:
    obstacle = _obstacles(plan)
    return [size for size in range(1, _LARGEST + 1) if obstacle(size) is None]


def require_servable(plan: Plan, size: int | None) -> None:
    if size is not None and (reason := _obstacles(plan)(size)) is not None:
        raise InputError(
            f"the export could not be served at tensor-parallel size {size}: {reason}. Sizes that "
            f"work: {', '.join(map(str, serving_sizes(plan)))}"
        )


def _obstacles(plan: Plan) -> Callable[[int], str | None]:
    config = plan.model_info.model.config.get_text_config()
    heads, kv_heads = (getattr(config, f"num_{n}_heads", None) for n in ("attention", "key_value"))
    widths: dict[tuple[int, int], str] = {}  # (split width, group size): a matrix that has them
    for member in plan.members:
        tile_rows, tile_columns = _tile(member.treatment.solver)
        for name, (rows, columns) in member.matrices.items():
            if (leaf := name.rpartition(".")[2]) in _SPLIT_BY_INPUT:
                widths.setdefault((columns, tile_columns), name)
            elif leaf in _SPLIT_BY_OUTPUT or (leaf == "q_proj" and tile_rows > 1):
                widths.setdefault((rows, tile_rows), name)

    def obstacle(size: int) -> str | None:
        if isinstance(heads, int) and heads % size:
            return f"it does not divide the {heads} attention heads"
        if isinstance(kv_heads, int) and kv_heads % size and size % kv_heads:
            return f"it does not fit the {kv_heads} key-value heads"
        for (width, unit), name in widths.items():
            if width % size:
                return f"it does not divide the width {width} of {name}"
            if size > 1 and width // size % unit:
                smaller = [str(n) for n in (32, 64) if width // size % n == 0 and n < unit]
                hint = f" (--group-size {' or '.join(smaller)} would)" if smaller else ""
                return (
                    f"{name} would be cut into slices of {width // size}, which groups of {unit} "
                    f"do not divide{hint}"
                )
        return None

    return obstacle


def _tile(settings: SolverSettings) -> tuple[int, int]:
    """The rows and columns of a matrix that share a scale, or 1 where a cut does no harm."""
    if (grid := settings.grid) is None:
        return 1, 1
    inputs = settings.inputs and settings.inputs.grid.group_size
    return grid.tile_rows or 1, math.lcm(grid.group_size or 1, inputs or 1)
