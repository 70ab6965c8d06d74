"""Having the workers round the multi-token-prediction layers, which see no data."""

from collections.abc import Collection, Mapping

from torch import Tensor

from orchestrator.cluster.pool import WorkerPool
from orchestrator.export.finishing import batches_of
from orchestrator.export.output import Output
from orchestrator.export.scheme_check import CACHE_SCALES
from orchestrator.planning.plan import Plan
from workers.compress.inputs import STATIC_PARTS
from workers.model.mtp import cache_scale_name, mtp_layers, split_layer
from workers.passes.without_data import FusedMatrix, InputScales, WithoutDataPass
from workers.protocol import BlockResult, Task
from workers.storage.decode import parts_of
from workers.storage.headers import StoredTensor, read_headers

# Of dense weights. It does not depend on the workers, so that the export's files do not either.
SHARE_BYTES = 1 << 30


def round_mtp(
    pool: WorkerPool,
    plan: Plan,
    task: Task,
    destination: Output,
    blocks: Mapping[int, BlockResult],
) -> dict[int, BlockResult]:
    """Round them with scales from the committed `blocks`. Returns them as one more block."""
    if not plan.mtp:
        return {}
    written: dict[str, StoredTensor] = {}
    inputs: InputScales = {}
    static = {m.like for m in plan.mtp if m.settings.inputs and m.settings.inputs.is_observed}
    if static or plan.recipe.kv_cache:
        paths = [destination.partial / s.file for block in blocks.values() for s in block.shards]
        for header in read_headers(paths, destination.store):
            written |= header
        reached = {each.name for block in blocks.values() for each in block.modules if each.tokens}
        inputs = {like[0]: _widest_inputs(like, reached, written) for like in static}
    cache = _cache_scales(plan, written)
    matrices = sorted(plan.mtp, key=lambda each: _place(plan, each))
    shares = batches_of(matrices, lambda m: m.shape[0] * m.shape[1] * m.dtype.itemsize, SHARE_BYTES)
    role = pool.assign(WithoutDataPass)(task)
    method = WithoutDataPass.round_mtp
    # Neighbours go to one worker, which may have to download each file that it reads from.
    tickets = [
        role.submit(at * role.size // len(shares), method, at, share, inputs, {} if at else cache)
        for at, share in enumerate(shares)
    ]
    whole = BlockResult(len(plan.blocks) + 1)
    for result in role.gather(tickets):
        whole.shards += result.shards
        whole.modules += result.modules
    return {whole.index: whole}


def _place(plan: Plan, matrix: FusedMatrix) -> tuple[str, int]:
    """The matrix's file, and its place there."""
    tensor = plan.model_info.checkpoint.tensors[matrix.keys[0]]
    stored = tensor if isinstance(tensor, StoredTensor) else tensor.parts[0]
    return stored.file.name, stored.offset or 0


def _widest_inputs(
    stems: Collection[str], reached: Collection[str], written: Mapping[str, StoredTensor]
) -> dict[str, Tensor]:
    """Pick the input scales that clip least, since experts of two layers are unrelated."""
    found = [
        {s: each.read() for s, each in parts_of(written, f"{stem}.input_", STATIC_PARTS).items()}
        for stem in [stem for stem in stems if stem in reached] or stems
    ]
    # A global scale multiplies, where a plain one divides.
    return max(
        found, key=lambda own: float(own["scale"] if "scale" in own else -own["global_scale"])
    )


def _cache_scales(plan: Plan, written: Mapping[str, StoredTensor]) -> dict[str, Tensor]:
    """Give each MTP layer the cache scales of the last block that has any."""
    keys = [key for key in written if key.endswith(CACHE_SCALES)]
    keys.sort(key=lambda key: int(split_layer(key)[0].rpartition(".")[2]))
    family = plan.model_info.model.config.model_type
    last = {cache_scale_name(split_layer(key)[1], family): written[key] for key in keys}
    layers = mtp_layers(plan.model_info.checkpoint.tensors)
    return {f"{layer}.{rest}": each.read() for layer in layers for rest, each in last.items()}
