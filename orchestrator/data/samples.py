"""Rows as the model sees them: token ids, and whatever its processor makes of images."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor

from orchestrator.data.rows import Row, Selection
from orchestrator.redaction import harmless
from workers.errors import InputError
from workers.offload.slabs import as_bytes

Inputs = dict[str, Tensor]
_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model", "tekken.json")
_PREVIEW_HEAD, _PREVIEW_TAIL = 300, 100  # characters


@dataclass(frozen=True)
class Samples:
    inputs: list[Inputs]  # each a batch of one
    cut: int
    skipped: int

    @property
    def tokens(self) -> int:
        return sum(each["input_ids"].numel() for each in self.inputs)

    def counts(self) -> dict[str, int]:
        rows = len(self.inputs)
        return {"rows": rows, "tokens": self.tokens, "cut": self.cut, "skipped": self.skipped}

    def digest(self) -> str:
        digest = hashlib.sha256()
        for inputs in self.inputs:
            for name, tensor in sorted(inputs.items()):
                digest.update(f"{name}{tuple(tensor.shape)}".encode())
                digest.update(as_bytes(tensor).numpy().data)
        return digest.hexdigest()


class Encoder:
    """The tokenizer and the processor are loaded only if some row needs them."""

    def __init__(self, folder: Path, config: Any, trust_remote_code: bool) -> None:
        self._folder, self._config, self._trust = folder, config, trust_remote_code

    def encode(self, selection: Selection, length: int) -> Samples:
        encoded, cut, skipped = [], 0, selection.skipped
        for row in selection.rows:
            inputs = self._encode(row)
            ids = inputs["input_ids"]
            # An image cannot be cut, as its features would no longer match its tokens.
            if not ids.numel() or (row.images and self._image_tokens(ids[:, length:]).any()):
                skipped += 1
                continue
            cut += ids.shape[1] > length
            encoded.append(
                {k: v[:, :length].clone() if v.shape == ids.shape else v for k, v in inputs.items()}
            )
        if not encoded:
            raise InputError(
                f"no row is usable: each has no tokens, or an image that ends past {length} tokens"
            )
        return Samples(encoded, cut, skipped)

    def preview(self, samples: Samples) -> str:
        """The first row as the model sees it, special tokens included, on one short line."""
        ids = samples.inputs[0]["input_ids"][0].tolist()
        if self._has_tokenizer:
            text = self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        else:
            text = " ".join(map(str, ids))
        if len(text) > _PREVIEW_HEAD + _PREVIEW_TAIL:
            text = f"{text[:_PREVIEW_HEAD]} [...] {text[-_PREVIEW_TAIL:]}"
        return f"first row ({len(ids)} tokens): {harmless(text)}"

    def small_examples(self, selection: Selection) -> list[Inputs]:
        """A short input with an image, if the data has any, for the check of replay."""
        row = next((row for row in selection.rows if row.images), None)
        if row is None:
            return []
        image = _open(row.images[0], row.where).resize((64, 64))
        return [self._encode(Row(row.where, text="a picture", images=[image]))]

    def _encode(self, row: Row) -> Inputs:
        try:
            if row.images:
                return self._with_images(row)
            if row.messages is not None:
                # The template writes the special tokens, so the tokenizer must not add its own.
                ids = self._tokenizer(self._chat(row), add_special_tokens=False)["input_ids"]
            else:
                ids = row.ids or self._tokenizer(row.text, verbose=False)["input_ids"]
        except InputError:
            raise
        except Exception as error:  # templates and processors raise what they like
            raise InputError(f"{row.where}: cannot be encoded: {error}") from error
        vocabulary = getattr(self._config.get_text_config(), "vocab_size", None)
        if ids and vocabulary and not 0 <= min(ids) <= max(ids) < vocabulary:
            raise InputError(f"{row.where}: token ids must be from 0 to {vocabulary - 1}")
        return {"input_ids": torch.tensor([ids], dtype=torch.long)}

    def _chat(self, row: Row) -> str:
        if not self._tokenizer.chat_template:
            raise InputError(f"{row.where}: the model has no chat template; give rows of text")
        return self._tokenizer.apply_chat_template(row.messages, tools=row.tools, tokenize=False)

    def _with_images(self, row: Row) -> Inputs:
        processor = self._processor
        marker = str(getattr(processor, "boi_token", None) or getattr(processor, "image_token", ""))
        text = row.text
        if text is not None and not (marker and marker in text):
            if processor.chat_template:
                row, text = replace(row, messages=[{"role": "user", "content": text}]), None
            else:
                text = f"{marker * len(row.images)}\n{text}"
        if text is None:
            text = processor.apply_chat_template(_with_image_parts(row), tokenize=False)
        start = processor.tokenizer.bos_token
        made = processor(
            text=[text],
            images=[[_open(image, row.where) for image in row.images]],
            add_special_tokens=not (start and text.startswith(start)),
            return_tensors="pt",
        )
        return {name: value for name, value in made.items() if isinstance(value, Tensor)}

    def _image_tokens(self, ids: Tensor) -> Tensor:
        token = getattr(self._config, "image_token_id", None)
        return torch.ones_like(ids, dtype=torch.bool) if token is None else ids == token

    @property
    def _has_tokenizer(self) -> bool:
        return any(any(self._folder.glob(pattern)) for pattern in _TOKENIZER_FILES)

    @cached_property
    def _tokenizer(self) -> Any:
        # Without its files transformers makes an empty tokenizer, and says nothing.
        if not self._has_tokenizer:
            raise InputError(f"{self._folder} has no tokenizer; add one, or give rows of input_ids")
        return self._load(transformers.AutoTokenizer, "tokenizer")

    @cached_property
    def _processor(self) -> Any:
        processor = self._load(transformers.AutoProcessor, "processor")
        if not hasattr(processor, "image_processor"):
            raise InputError(f"the data has images, but {self._folder} has no image processor")
        return processor

    def _load(self, auto_class: Any, what: str) -> Any:
        try:
            return auto_class.from_pretrained(self._folder, trust_remote_code=self._trust)
        except Exception as error:
            raise InputError(f"cannot load the {what} of {self._folder}: {error}") from error


def _with_image_parts(row: Row) -> list[dict[str, Any]]:
    """The turns with content as parts. Images with no place get one in the first user turn."""
    messages = []
    for message in row.messages or ():
        content = message.get("content") or ""
        parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
        messages.append({**message, "content": list(parts)})
    placed = sum(part.get("type") == "image" for each in messages for part in each["content"])
    first = next((each for each in messages if each["role"] == "user"), messages[0])
    first["content"][:0] = [{"type": "image"}] * (len(row.images) - placed)
    return messages


def _open(image: Any, where: str) -> Image.Image:
    if isinstance(image, Image.Image):
        return image.convert("RGB")
    try:
        with Image.open(image) as opened:
            return opened.convert("RGB")
    except (OSError, AttributeError) as error:
        raise InputError(f"{where}: cannot open the image: {error}") from None
