"""What the driver knows of a model without loading weights: its headers, config and traits."""

import copy
import glob
import os
from collections.abc import Collection, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from orchestrator.base.settings import Job, PlanRequest
from orchestrator.data.rows import Selection, local_paths
from orchestrator.data.samples import Encoder, Samples
from orchestrator.planning.file_kinds import LOADED, is_kind
from orchestrator.planning.side_files import SideFiles, sort_side_files
from orchestrator.planning.source import ModelSource
from orchestrator.planning.source_checks import check_source
from orchestrator.planning.unindexed import Tensors, refuse_adapter, unindexed_tensors
from workers.errors import InputError, refusing, some
from workers.model.backward import backward_obstacle
from workers.model.layout import Layout
from workers.model.local import ModelSpec
from workers.model.positions import most_tokens
from workers.model.skeleton import build_skeleton, loading_notices, unused_tensors
from workers.model.twin import ModelTraits, forward_obstacle, observe
from workers.storage.checkpoint import Checkpoint, CheckpointView
from workers.storage.headers import bounded_json, read_folder
from workers.storage.source_reader import Listing
from workers.storage.zero_tails import refuse_zero_tails


class ModelInfo:
    traits: ModelTraits  # set by `check`

    def __init__(
        self, source: Path | ModelSource, trust_remote_code: bool, uses_weights: bool = True
    ) -> None:
        """Read a model's config and headers, from their server if the folder lacks the weights.

        Unless `uses_weights` is false, as for a plan, a download must also have finished.
        """
        self.source = source if isinstance(source, ModelSource) else ModelSource(source)
        self.folder = folder = self.source.folder
        self.trust_remote_code = trust_remote_code
        self.repo = self.source.repo
        names = {path.name for path in folder.iterdir()}
        names |= {name for name in self.source.files if "/" not in name}
        refuse_adapter(folder, names)
        for path in folder.glob("*.json"):  # libraries parse these with no limit
            if is_kind(path.name, LOADED) and path.is_file():
                bounded_json(path)
        stored = None
        self.unindexed: Tensors = {}
        if (folder / "config.json").exists():
            stored, self.unindexed = _headers(self.source, names)
            stored |= self.unindexed
        self.checkpoint = Checkpoint(folder, stored=stored)
        if uses_weights and self.source.may_be_unfinished:
            with refusing():
                refuse_zero_tails(self.checkpoint.stored.values())
        self.model = build_skeleton(self.checkpoint, torch.float32, trust_remote_code)
        self.layout = Layout(self.model, self.checkpoint)
        self.encoder = Encoder(folder, self.model.config, trust_remote_code)

    @classmethod
    def of(cls, source: ModelSource, job: Job | PlanRequest) -> "ModelInfo":
        """The model of a job, whose own files may lie in the model's folder."""
        model_info = cls(source, job.trust_remote_code, not isinstance(job, PlanRequest))
        given = [each for each in (job.data, job.eval_data) if each is not None]
        data = [path for each in given for path in local_paths(each)]
        outputs = [each for each in (job.out, job.scratch_dir) if isinstance(each, Path)]
        for out in [each.resolve() for each in outputs]:
            beside = (f"{glob.escape(out.name)}.{end}" for end in ("partial", "old-*", "kept-*"))
            outputs += [path for pattern in beside for path in out.parent.glob(pattern)]
        model_info.side_files = model_info.sort_files(job.include_files, data, outputs)
        return model_info

    @cached_property
    def side_files(self) -> SideFiles:
        return self.sort_files()

    def sort_files(
        self, include: Collection[str] = (), data: Iterable[Path] = (), outputs: Iterable[Path] = ()
    ) -> SideFiles:
        return sort_side_files(self.source, self.shards, include, data, outputs)

    def check(self, examples: list[dict[str, Any]] | None = None) -> "ModelInfo":
        """Refuse a model that cannot be run block by block, or whose weights are not all there."""
        check_source(self.model, self.layout)
        for name, shape in self.layout.shapes.items():
            key = self.layout.key_of(name)
            if key is not None and (stored := self.checkpoint.tensors[key].shape) != shape:
                raise InputError(f"{key} has shape {stored}, but the config gives it {shape}")
        named = self.model.named_parameters(remove_duplicate=False)
        if absent := [name for name, _ in named if name not in self.layout.origins]:
            raise InputError(
                f"{self.folder} lacks weights that its config calls for: {some(absent)}"
            )
        self.traits = observe(self.model, examples)
        return self

    @property
    def notices(self) -> list[str]:
        """What the checkpoint has that plays no part in its model."""
        return loading_notices(self.model, self.layout)

    def with_view(self, view: CheckpointView) -> "ModelInfo":
        """Return this model, once it has been checked, as it is seen through one more view."""
        seen = copy.copy(self)
        seen.side_files = self.side_files
        views = [*self.checkpoint.views, view]
        seen.checkpoint = Checkpoint(self.folder, stored=self.checkpoint.stored, views=views)
        seen.model = build_skeleton(seen.checkpoint, torch.float32, self.trust_remote_code)
        seen.layout = Layout(seen.model, seen.checkpoint)
        seen.check().traits = self.traits  # these also cover the job's own kinds of input
        return seen

    @property
    def unused_tensors(self) -> set[str]:
        """The checkpoint's tensors that the model has no place for."""
        return unused_tensors(self.layout)

    @cached_property
    def backward_obstacle(self) -> str | None:
        """Why no gradient can be taken through the blocks, once the model has been checked."""
        return backward_obstacle(self.model, self.traits.blocks)

    @cached_property
    def bfloat16_obstacle(self) -> str | None:
        """Why the model's own code cannot run in bfloat16 on a CPU; None if it can."""
        skeleton = build_skeleton(self.checkpoint, torch.bfloat16, self.trust_remote_code)
        return forward_obstacle(skeleton)

    @property
    def hidden_size(self) -> int | None:
        return getattr(self.model.config.get_text_config(), "hidden_size", None)

    def spec(self, dtype: torch.dtype) -> ModelSpec:
        return ModelSpec(
            dtype=dtype,
            trust_remote_code=self.trust_remote_code,
            traits=self.traits,
            listing=self.listing(),
        )

    @property
    def shards(self) -> set[str]:
        stored = self.checkpoint.stored.values()
        return {os.path.relpath(file, self.folder) for file in {t.file for t in stored}}

    def listing(self) -> Listing:
        return Listing.of(self.checkpoint, self.repo)

    def encode(self, rows: Selection, length: int) -> Samples:
        """The rows, cut to `length` or to the most that the model takes."""
        return self.encoder.encode(rows, self.longest(length))

    def longest(self, length: int) -> int:
        return min(length, most_tokens(self.model) or length)

    def keys_of(self, block: str) -> list[str]:
        """The checkpoint keys of a block. A tied tensor counts only for its first name."""
        leaders = {name: names[0] for names in self.layout.ties for name in names[1:]}
        origins = self.layout.origins
        keys = (
            key
            for name in self.model.get_submodule(block).state_dict(prefix=f"{block}.")
            if name in origins and origins[name] is not origins.get(leaders.get(name, ""))
            for key in origins[name].keys
        )
        return list(dict.fromkeys(keys))

    def tied_copies(self) -> list[str]:
        """Stored duplicates of tied tensors. One that differs is kept: transformers unties it."""
        return self._tied_copies

    @cached_property
    def _tied_copies(self) -> list[str]:
        copies = []
        for names in self.layout.ties:
            leader, *others = dict.fromkeys(self.layout.key_of(name) for name in names)
            copies += [
                key for key in others if leader and key and self.checkpoint.equal(leader, key)
            ]
        return copies


def _headers(source: ModelSource, names: set[str]) -> tuple[Tensors, Tensors]:
    """The tensors that the index lists, and those that only other files hold."""
    with refusing():
        indexed = read_folder(source.folder, source.store())
        return indexed, unindexed_tensors(source.folder, names, indexed, source.store())
