"""Saving a sharded model: each owner writes its blocks, and the rest comes from the source."""

import logging
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path

from compressed_tensors.quantization import QuantizationScheme
from torch import Tensor

from orchestrator.export.finishing import (
    GlobalWeightsMap,
    OnWorker,
    finish_export,
    take_shards,
    write_json,
)
from orchestrator.export.folder_output import FolderOutput
from orchestrator.export.ownership import REPORT
from orchestrator.export.verify import find_export, verify_export
from orchestrator.recipe.loading import RECIPE
from orchestrator.serving.export_config import config_entries
from orchestrator.sharded.owners import Owners
from orchestrator.source.model_info import ModelInfo
from workers.errors import InputError
from workers.formats.shards import ShardWriter, save_shard
from workers.owner.role import Owner
from workers.owner.writing import Manifest, as_stored
from workers.runtime.call import Call

log = logging.getLogger("shardline")


def save(
    owners: Owners,
    out: Path,
    format_name: str | None,
    state: Mapping[str, Tensor],
    overwrite: bool,
    include: Collection[str],
) -> None:
    """Write the checkpoint, verify it, and give the folder its name."""
    model_info = owners.model_info
    destination = FolderOutput(out, overwrite, [], owners.scratch_dir)
    destination.set_source(model_info.source)
    if destination.read_journal() is not None:
        raise InputError(f"{destination.partial} holds an unfinished run; choose another folder")
    owners.listing.require_unchanged()
    weights = owners.locate_weights()
    weights.drop(model_info.tied_copies)
    given = _under_stored_names(model_info, weights, state)
    weights.places |= {k: OnWorker(tuple(v.shape), v.dtype, v.cpu) for k, v in given.items()}
    with destination.claimed(), owners.alive():
        folder = destination.partial
        # A weight that has scales may shrink when it is compressed, so it is not counted.
        fixed = [key for key in weights if format_name == "dense" or f"{key}_scale" not in weights]
        side = model_info.side_files = model_info.sort_files(
            include, outputs=[destination.out, folder]
        )
        if (model_info.folder / RECIPE).exists():  # it no longer says how the weights were made
            side.left_out.setdefault("other files", []).append(RECIPE)
        destination.require_space(sum(weights.info(key).nbytes for key in fixed) + side.nbytes)
        destination.begin_export(keep=set())
        inbox = destination.open_inbox()
        owners.pool.open_output(folder, inbox)
        schemes = _write_blocks(owners, weights, given, destination, format_name)
        writer = ShardWriter(partial(save_shard, inbox), "model-given")
        for key, value in given.items():
            if isinstance(weights.places.get(key), OnWorker):
                writer.add(key, value.clone())
        take_shards(destination, weights, writer.finish())
        config = config_entries(model_info, weights.infos(), _groups(schemes), schemes, {}, None)
        contents = finish_export(owners.pool, destination, model_info, weights, config)
        write_json(folder / REPORT, {"format": 1, "saved_by": "ShardedModel", **contents})
        for notice in side.notices + verify_export(find_export(folder))["notices"]:
            log.warning(notice)
        owners.listing.require_unchanged()
        destination.publish()


def _write_blocks(
    owners: Owners,
    weights: GlobalWeightsMap,
    given: dict[str, Tensor],
    destination: FolderOutput,
    format_name: str | None,
) -> dict[str, QuantizationScheme]:
    """Have the owners write their blocks. Returns the scheme of each module that has one."""
    calls = []
    for index, name in enumerate(owners.blocks):
        keys = [*owners.model_info.keys_of(name), *owners.manifests.get(index, Manifest()).held]
        modules = {key.rpartition(".")[0] for key in keys}
        own = {key: each for key, each in given.items() if key.rpartition(".")[0] in modules}
        dtypes = {key: weights.info(key).dtype for key in (*keys, *own) if key in weights}
        weights.drop(dtypes)
        calls.append(Call(Owner.write, index, dtypes, own, format_name))
    schemes: dict[str, QuantizationScheme] = {}
    for shards, found in owners.ask_in_turn(calls, at_once=owners.pool.size):
        take_shards(destination, weights, shards)
        schemes |= found
    return schemes


def _groups(schemes: dict[str, QuantizationScheme]) -> list[QuantizationScheme]:
    """Return the config's groups. One scheme targets every Linear; several name their layers."""
    names: dict[str, list[str]] = {}
    for name, scheme in schemes.items():
        names.setdefault(scheme.model_dump_json(), []).append(name)
    return [
        schemes[group[0]].model_copy(update={"targets": group if len(names) > 1 else ["Linear"]})
        for group in names.values()
    ]


def _under_stored_names(
    model_info: ModelInfo, weights: GlobalWeightsMap, state: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Return a state dict as the checkpoint would store it, with each tied weight once."""
    layout = model_info.layout
    given: dict[str, Tensor] = {}
    leaders = {name: names[0] for names in layout.ties for name in names}
    for name, value in state.items():
        origin = layout.origins.get(name)
        if name in weights and (origin is None or name in origin.keys):
            stored = {name: value}
        elif origin is not None and origin.converter is not None:
            stored = as_stored(layout, {each: state.get(each) for each in layout.made_with(name)})
        else:
            stored = as_stored(layout, {leaders.get(name, name): value})
        for key, tensor in stored.items():
            if key in given and not given[key].equal(tensor):
                raise InputError(
                    f"the state dict has two values for {key}, which {name} is tied to"
                )
            given[key] = tensor.detach()
    return given
