"""`open_model`: opening a job's model, which may be one that is loaded in memory.

A loaded model is saved to a scratch folder, which workers then read. The folder is made to look
like the one that the model was loaded from, its origin, and the model that it describes is compared
with the given one.
"""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from orchestrator.base.settings import JobOptions, Resources
from orchestrator.recipe.loading import RECIPE
from orchestrator.source import loader_files as kinds
from orchestrator.source.finding import ModelSource, find_model
from orchestrator.source.loader_files import is_kind
from orchestrator.source.side_files import sort_side_files
from workers.errors import InputError, refusing
from workers.formats.hub import cached_revision
from workers.runtime.scratch import Scratch

_TOKENIZER = (
    *kinds.TOKENIZER_FILES,
    *("chat_template.*", "additional_chat_templates/*", "tokenizer.*", "*.tiktoken"),
    "tokenization_*.py",
)
_PROCESSOR = ("*processor_config.json", "audio_tokenizer_config.json", "*processing_*.py")


@dataclass(frozen=True, kw_only=True)
class LoadedSource(ModelSource):
    """The scratch folder that a model in memory was saved to."""

    origin: ModelSource | None  # what it was loaded from, if that is still there
    class_name: str
    left_behind: list[str] = field(default_factory=list)  # notices of what only the origin has
    may_be_unfinished: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return self.class_name if self.origin is None else self.origin.name

    @property
    def place(self) -> str:
        return "the loaded model"

    @property
    def notices(self) -> list[str]:
        if any(is_kind(path.name, _TOKENIZER) for path in self.folder.iterdir()):
            return self.left_behind
        missing = "the loaded model's tokenizer was not found; pass tokenizer= or processor="
        return [*self.left_behind, missing]


def is_loaded(model: Any) -> bool:
    """Say whether `model` is an object in memory, and not a name or a path."""
    return not isinstance(model, str) and not hasattr(model, "__fspath__")


@contextmanager
def open_model(
    model: Any, resources: Resources, tokenizer: Any = None, processor: Any = None
) -> Iterator[ModelSource]:
    """Open any kind of model for a job. A loaded one's files exist only inside the context.

    Args:
        model: A folder, the address of one in a bucket, a name on the Hub, or a loaded model.
        resources: The job's options, for its revision, scratch folder and trust in code.
        tokenizer: For a loaded model, the tokenizer to use in place of its origin's.
        processor: The same for a processor.
    """
    if not is_loaded(model):
        if tokenizer is not None or processor is not None:
            raise InputError(
                f"tokenizer= and processor= go with a loaded model; {model} has its own"
            )
        yield find_model(model, resources.revision)
        return
    if resources.revision is not None:
        raise InputError("--revision is for a model on the Hub, and this one is already loaded")
    from orchestrator.source import loaded_checkpoint  # it imports torch

    model = loaded_checkpoint.unwrapped(model)
    scratch = Scratch(resources.scratch_dir or Path(tempfile.gettempdir()))
    folder = scratch.folder / "model"
    try:
        origin = _origin_of(model)
        notices = loaded_checkpoint.save_loaded(model, origin, folder)
        if origin is not None:
            notices += _copy_side_files(origin, resources, folder, tokenizer, processor)
        _save_preprocessors(tokenizer, processor, folder)
        kind = type(model).__name__
        source = LoadedSource(folder, origin=origin, class_name=kind, left_behind=notices)
        loaded_checkpoint.refuse_differences(model, source, resources.trust_remote_code)
        yield source
    except InputError as error:
        error.args = (str(error).replace(str(folder), "the loaded model"),)
        raise
    finally:
        scratch.remove()


def _origin_of(model: Any) -> ModelSource | None:
    if not (name := model.config.name_or_path):
        return None
    is_folder = Path(name).expanduser().is_dir()
    try:
        return find_model(name, None if is_folder else cached_revision(name))
    except InputError:  # notices say so if the tokenizer or draft layers are then missing
        return None


def _copy_side_files(
    origin: ModelSource, resources: Resources, folder: Path, tokenizer: Any, processor: Any
) -> list[str]:
    """Take what the origin's own export would have, except what the loaded model replaces."""
    names = {*origin.files, *(path.name for path in origin.folder.iterdir())}
    weights = ("model*.safetensors", *kinds.PICKLED_WEIGHTS)
    shards = [name for name in names if is_kind(name, weights)]
    job = resources if isinstance(resources, JobOptions) else None
    side = sort_side_files(origin, shards, job.include_files if job else ())
    replaced: tuple[str, ...] = () if processor is None else _PROCESSOR
    replaced += () if tokenizer is None and processor is None else _TOKENIZER
    side.copied = {
        name: nbytes
        for name, nbytes in side.copied.items()
        if not (folder / name).exists() and not (replaced and is_kind(name, replaced))
    }
    with refusing():
        side.write(folder)
    if (origin.folder / RECIPE).is_file():  # it is read for the export's history, and not copied
        shutil.copyfile(origin.folder / RECIPE, folder / RECIPE)
    return side.notices if job else []


def _save_preprocessors(tokenizer: Any, processor: Any, folder: Path) -> None:
    for keyword, given in (("processor", processor), ("tokenizer", tokenizer)):
        if given is None:
            continue
        if not hasattr(given, "save_pretrained"):
            raise InputError(f"{keyword}= takes a loaded {keyword}, not {type(given).__name__}")
        given.save_pretrained(folder)
