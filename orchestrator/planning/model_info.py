"""What the driver knows of a model without loading weights: its headers, config and traits."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from orchestrator.data.rows import Selection
from orchestrator.data.samples import Encoder, Samples
from workers.errors import InputError, RunError, some
from workers.model.layout import Layout
from workers.model.local import ModelSpec
from workers.model.skeleton import build_skeleton
from workers.model.twin import ModelTraits, observe
from workers.storage.checkpoint import Checkpoint
from workers.storage.headers import StoredTensor, read_folder
from workers.storage.hub import HubRepo
from workers.storage.source_reader import HubStore, Listing

_COMPARED_BYTES = 64 << 20


class ModelInfo:
    traits: ModelTraits  # set by `check`

    def __init__(self, folder: Path, trust_remote_code: bool, repo: HubRepo | None = None) -> None:
        """With `repo`, the headers of weights that the folder lacks are read from the Hub."""
        self.folder = folder
        self.trust_remote_code = trust_remote_code
        self.repo = repo
        has_config = (folder / "config.json").exists()
        self.checkpoint = Checkpoint(
            folder, stored=_headers(folder, repo) if repo and has_config else None
        )
        self.model = build_skeleton(self.checkpoint, torch.float32, trust_remote_code)
        self.layout = Layout(self.model, self.checkpoint)
        self.encoder = Encoder(folder, self.model.config, trust_remote_code)

    def check(self, examples: list[dict[str, Any]] | None = None) -> "ModelInfo":
        """Refuse a model that cannot be run block by block, or whose weights are not all there."""
        for name, shape in self.layout.shapes.items():
            key = self.layout.key_of(name)
            if key is not None and (stored := self.checkpoint.tensors[key].shape) != shape:
                raise InputError(f"{key} has shape {stored}, but the config gives it {shape}")
        self.traits = observe(self.model, examples)
        named = self.model.named_parameters(remove_duplicate=False)
        if absent := [name for name, _ in named if name not in self.layout.origins]:
            raise InputError(
                f"{self.folder} lacks weights that its config calls for: {some(absent)}"
            )
        return self

    def spec(self, dtype: torch.dtype) -> ModelSpec:
        return ModelSpec(
            folder=self.folder,
            dtype=dtype,
            trust_remote_code=self.trust_remote_code,
            traits=self.traits,
            listing=self.listing(),
        )

    def listing(self) -> Listing:
        return Listing.of(self.checkpoint, self.repo)

    def encode(self, rows: Selection, length: int) -> Samples:
        """The rows, cut to `length` or to the most that the model takes."""
        return self.encoder.encode(rows, self.longest(length))

    def longest(self, length: int) -> int:
        most = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        return min(length, most) if isinstance(most, int) and most > 0 else length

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
        copies = []
        for names in self.layout.ties:
            leader, *others = dict.fromkeys(self.layout.key_of(name) for name in names)
            copies += [key for key in others if leader and key and self._equal(leader, key)]
        return copies

    def _equal(self, first: str, second: str) -> bool:
        a = self.checkpoint.tensors[first]
        b = self.checkpoint.tensors[second]
        if a.shape != b.shape or not a.shape:
            return False
        rows = range(a.shape[0])
        step = max(1, _COMPARED_BYTES * len(rows) // max(a.nbytes, 1))
        pieces = (rows[start : start + step] for start in rows[::step])
        return all(torch.equal(a.read(piece), b.read(piece)) for piece in pieces)


def _headers(folder: Path, repo: HubRepo) -> dict[str, StoredTensor]:
    with suppress(InputError):  # all may be here, and the Hub out of reach
        return read_folder(folder)
    try:
        return read_folder(folder, HubStore(folder, repo))
    except RunError as error:
        raise InputError(str(error)) from None
