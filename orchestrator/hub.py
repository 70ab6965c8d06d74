"""Finding a model: a local folder, or a repository on the Hugging Face Hub."""

import logging
import os
import re
from fnmatch import fnmatch
from pathlib import Path

from workers.errors import InputError

log = logging.getLogger("shardline")

# Other copies of the weights, which are neither downloaded nor carried into an export.
OTHER_WEIGHTS = (
    "*.gguf",
    "*.h5",
    "*.mlmodel",
    "*.msgpack",
    "*.onnx",
    "*.onnx_data",
    "*.ot",
    "*.tflite",
    "consolidated*",
    "coreml/*",
    "metal/*",
    "onnx/*",
    "openvino/*",
    "original/*",
    "runs/*",
)
PICKLED_WEIGHTS = ("pytorch_model*.bin", "pytorch_model.bin.index.json")


def is_other_weights(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in (*OTHER_WEIGHTS, *PICKLED_WEIGHTS))


def locate(model: str | Path) -> Path:
    """The folder that holds the model, after downloading it if need be."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path.absolute()
    if path.exists():
        raise InputError(f"{path} is a file; give the folder that holds config.json")
    looks_like_name = isinstance(model, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model)
    if not looks_like_name:
        raise InputError(f"no such model folder: {path}")
    folder = _download(str(model), [*OTHER_WEIGHTS, *PICKLED_WEIGHTS])
    if not any(folder.glob("model*.safetensors")):
        folder = _download(str(model), list(OTHER_WEIGHTS))
    return folder


def _download(name: str, skipped: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, ignore_patterns=skipped))
    except errors.GatedRepoError:
        raise InputError(f"{name} is gated: accept its terms on the Hub, and log in") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(f"{name} is neither a local folder nor a model on the Hub") from None
    except (errors.HfHubHTTPError, OSError) as error:
        # transformers caches only the files that it needs, and those are enough.
        cached = Path(getattr(error, "snapshot_path", None) or os.devnull)
        if (cached / "config.json").exists():
            log.warning("the Hub cannot be reached, so only the cached files of %s are used", name)
            return cached
        cause = str(error).strip().splitlines()[0]
        raise InputError(
            f"{name} is not a local folder, and cannot be fetched from the Hub: {cause}"
        ) from None
