"""Turning a run's committed blocks into a complete export."""

from itertools import chain, cycle
from pathlib import Path
from typing import Any

from orchestrator.cluster.pool import WorkerPool
from orchestrator.export import assemble
from orchestrator.export.contents import describe_contents
from orchestrator.export.mtp import unmatched_after
from orchestrator.export.output import Output
from orchestrator.export.scheme_check import CACHE_SCALES
from orchestrator.export.weights_map import GlobalWeightsMap
from orchestrator.planning.plan import Plan
from orchestrator.recipe.history import RECIPE
from workers.errors import RunError, some
from workers.passes.head import HeadPass
from workers.protocol import BlockResult, ModuleRecord, Task
from workers.storage.durable import checksum
from workers.storage.headers import read_json
from workers.storage.interleaved import interleaved_key, is_interleaved
from workers.worker import Worker

_READ_TOGETHER = 8  # shards, by one worker


def round_head(
    pool: WorkerPool, plan: Plan, task: Task, destination: Output
) -> dict[int, BlockResult]:
    """Quantize the output head, if the recipe targets it, and return it as one more block."""
    if plan.head is None:
        return {}
    role = pool.assign(HeadPass, rank=0)(task)
    result = role.call(0, HeadPass.round, plan.head, plan.targets[-1].solver)
    for shard in result.shards:
        destination.adopt(shard.file)
    return {result.index: result}


def write_export(
    pool: WorkerPool,
    plan: Plan,
    blocks: dict[int, BlockResult],
    destination: Output,
) -> dict[str, Any]:
    """Returns the report's entries on what the export holds."""
    folder = destination.partial
    weights = GlobalWeightsMap(plan.model_info.checkpoint)
    weights.drop(plan.model_info.tied_copies())
    for block in plan.blocks:
        weights.drop(block.replaced)
    if plan.head is not None:
        weights.drop([f"{plan.head.stem}.weight"])
    weights.drop(plan.mtp_keys)
    stems = {*plan.matrices, *(stem for matrix in plan.mtp for stem in matrix.shapes)}
    shards = [shard for index in sorted(blocks) for shard in blocks[index].shards]
    weights.commit(folder, shards, destination.store)
    if lost := [stem for stem in sorted(stems) if not _is_written(stem, weights)]:
        raise RunError(f"no worker wrote {some(lost)}")
    modules = [module for result in blocks.values() for module in result.modules]
    files = assemble.complete(
        pool,
        plan.model_info,
        weights,
        destination,
        plan.schemes,
        [target.name for target in plan.quantized],
        {key: value for step in plan.steps for key, value in step.config.items()},
        _sparsity_config(plan, modules, weights),
    )
    if plan.unties_head:
        config = read_json(folder / "config.json")
        for each in (config, config.get("text_config", {})):
            each["tie_word_embeddings"] = False
        assemble.write_json(folder / "config.json", config)
    assemble.write_text(folder / RECIPE, plan.recipe.to_yaml())
    added = [
        name
        for name in weights.keys() - plan.model_info.checkpoint.tensors.keys()
        if name.rpartition(".")[0] not in stems and not name.endswith(CACHE_SCALES)
        if not is_interleaved(name)
    ]
    contents = describe_contents(plan.model_info, weights, folder, [*files, RECIPE], added)
    return contents | {"unmatched_tensors": unmatched_after(plan, contents["unmatched_tensors"])}


def _is_written(stem: str, weights: GlobalWeightsMap) -> bool:
    keys = [f"{stem}.{form}" for form in ("weight", "weight_packed", "bitmask")]
    return any(key in weights for key in (*keys, interleaved_key(stem, "weight_packed")))


def count_zeros(modules: list[ModuleRecord], field: str) -> dict[str, Any] | None:
    """Sparsity figures over the modules whose record has `field`."""
    modules = [module for module in modules if getattr(module, field) is not None]
    if not modules:
        return None
    sizes = [module.shape[0] * module.shape[1] for module in modules]
    zeros = sum(getattr(module, field) * size for module, size in zip(modules, sizes, strict=True))
    structure = "2:4" if all(module.structure == "2:4" for module in modules) else "unstructured"
    return {"matrices": len(modules), "zeros": round(zeros / sum(sizes), 4), "structure": structure}


def _sparsity_config(
    plan: Plan, modules: list[ModuleRecord], weights: GlobalWeightsMap
) -> dict[str, Any] | None:
    """Only for the bitmask formats: vLLM refuses a sparsity config that has targets."""
    masked = [module for module in modules if f"{module.name}.bitmask" in weights]
    if (figures := count_zeros(masked, "sparsity")) is None:
        return None
    stems = {module.name for module in masked}
    names = [m.name for m in plan.targets if m.experts is None and m.matrices.keys() & stems]
    return {
        "format": plan.recipe.sparse_format,
        "targets": sorted({*names, *stems}),
        "ignore": [],
        "global_sparsity": figures["zeros"],
        "sparsity_structure": figures["structure"],
    }


def checksums_by_workers(pool: WorkerPool, reaches: list[bool], paths: list[Path]) -> list[str]:
    """Workers that reach the output read its shards back; the driver only if none does."""
    ranks = [rank for rank, direct in enumerate(reaches) if direct]
    if not ranks:
        return list(map(checksum, paths))
    theirs = [path for path in paths if path.match("model-*.safetensors")]
    size = min(_READ_TOGETHER, max(1, len(theirs) // len(ranks)))
    batches = [theirs[at : at + size] for at in range(0, len(theirs), size)]
    tickets = [pool.submit(r, Worker.checksums, batch) for r, batch in zip(cycle(ranks), batches)]
    found = dict(zip(theirs, chain(*pool.gather(tickets)), strict=True))
    return [found.get(path) or checksum(path) for path in paths]
