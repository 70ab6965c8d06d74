"""A model in memory as a source. It is saved to a scratch folder, which workers then read."""

import copy
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.base.settings import Resources
from orchestrator.planning import file_kinds as kinds
from orchestrator.planning.file_kinds import is_kind
from orchestrator.planning.hub import find
from orchestrator.planning.source import ModelSource
from workers.errors import InputError, first_line, is_disk_full, size, some
from workers.runtime.scratch import Scratch

_SHARD_SIZE = "5GB"  # a shard of weights that are on a GPU or offloaded passes through host memory
_TOKENIZER = (
    *kinds.TOKENIZER_FILES,
    *("chat_template.*", "additional_chat_templates/*", "tokenizer.*", "*.tiktoken"),
    "tokenization_*.py",
)
_PROCESSOR = ("*processor_config.json", "audio_tokenizer_config.json", "*processing_*.py")


@dataclass(frozen=True, kw_only=True)
class LoadedSource(ModelSource):
    origin: ModelSource | None  # what it was loaded from, if that is still there
    class_name: str

    @property
    def name(self) -> str:
        return self.class_name if self.origin is None else self.origin.name

    @property
    def place(self) -> str:
        return "the loaded model"

    @property
    def notices(self) -> list[str]:
        if any(is_kind(path.name, _TOKENIZER) for path in self.folder.iterdir()):
            return []
        return ["the loaded model's tokenizer was not found; pass tokenizer= or processor="]


def is_loaded(model: Any) -> bool:
    return not isinstance(model, str) and not hasattr(model, "__fspath__")


@contextmanager
def open_source(
    model: Any, resources: Resources, tokenizer: Any = None, processor: Any = None
) -> Iterator[ModelSource]:
    """A folder, a name or a loaded model. The last one's files exist only inside the context."""
    if not is_loaded(model):
        if tokenizer is not None or processor is not None:
            raise InputError(
                f"tokenizer= and processor= go with a loaded model; {model} has its own"
            )
        yield find(model, resources.revision)
        return
    if resources.revision is not None:
        raise InputError("--revision is for a model on the Hub, and this one is already loaded")
    model = _plain_model(model)
    scratch = Scratch(resources.scratch_dir or Path(tempfile.gettempdir()))
    folder = scratch.folder / "model"
    try:
        origin = _origin_of(model)
        _save_weights(model, folder)
        _save_side_files(origin, tokenizer, processor, folder)
        yield LoadedSource(folder, origin=origin, class_name=type(model).__name__)
    except InputError as error:
        error.args = (str(error).replace(str(folder), "the loaded model"),)
        raise
    finally:
        scratch.remove()


def _plain_model(model: Any) -> Any:
    from torch import nn
    from transformers import PreTrainedModel

    if isinstance(model, nn.Module):
        names = (name for name, each in model.named_modules() if _is_adapter_layer(each))
        if adapted := list(names):
            raise InputError(
                f"the loaded model has adapter layers ({some(adapted, 2)}); pass the model that "
                "PEFT's merge_and_unload() returns"
            )
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _plain_model(model.module)
    if hasattr(model, "_orig_mod"):  # of torch.compile
        return _plain_model(model._orig_mod)
    if not isinstance(model, PreTrainedModel):
        raise InputError(
            "a model is a folder, a name on the Hub or a loaded transformers model, not "
            f"{type(model).__name__}"
        )
    return model


def _is_adapter_layer(module: Any) -> bool:
    return any(kind.__name__ == "BaseTunerLayer" for kind in type(module).__mro__)


def _origin_of(model: Any) -> ModelSource | None:
    if not (name := model.config.name_or_path):
        return None
    is_folder = Path(name).expanduser().is_dir()
    try:
        return find(name, None if is_folder else getattr(model.config, "_commit_hash", None))
    except InputError:  # `notices` says so if the tokenizer is then missing
        return None


def _save_weights(model: Any, folder: Path) -> None:
    needed = sum(parameter.nbytes for parameter in model.parameters())
    if needed > (free := shutil.disk_usage(folder.parent).free):
        raise InputError(
            f"the loaded model is saved for the workers, which takes {size(needed)}, and "
            f"{folder.parent.parent} has {size(free)} free; give scratch_dir= a larger disk"
        )
    # Saving writes to the configs, so a view of the model with copies of them is saved.
    view = copy.copy(model)
    for name in ("config", "generation_config"):
        vars(view)[name] = copy.deepcopy(getattr(model, name, None))
    try:
        type(model).save_pretrained(view, folder, max_shard_size=_SHARD_SIZE)
    except Exception as error:  # transformers and safetensors raise what they like
        advice = "; give scratch_dir= a larger disk" if is_disk_full(error) else ""
        raise InputError(f"cannot save the loaded model: {first_line(error)}{advice}") from error


def _save_side_files(
    origin: ModelSource | None, tokenizer: Any, processor: Any, folder: Path
) -> None:
    """What was not passed comes from where the model was loaded, as do its card and licence."""
    wanted = kinds.LEGAL
    if processor is None:
        wanted += _PROCESSOR if tokenizer is not None else _PROCESSOR + _TOKENIZER
    if origin is not None:
        for path in (*origin.folder.glob("*"), *origin.folder.glob("additional_chat_templates/*")):
            name = path.relative_to(origin.folder).as_posix()
            if path.is_file() and is_kind(name, wanted):
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, folder / name)
    for keyword, given in (("processor", processor), ("tokenizer", tokenizer)):
        if given is None:
            continue
        if not hasattr(given, "save_pretrained"):
            raise InputError(f"{keyword}= takes a loaded {keyword}, not {type(given).__name__}")
        given.save_pretrained(folder)
