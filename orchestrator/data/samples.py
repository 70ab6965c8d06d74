"""Encoding the chosen rows as the model's inputs: token ids, and tensors for their images."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from orchestrator.base.redaction import harmless
from orchestrator.data.chat import render, with_image_parts
from orchestrator.data.images import open_image
from orchestrator.data.rows import Row, Selection
from workers.errors import InputError
from workers.runtime.slabs import as_bytes

Inputs = dict[str, Tensor]
_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model", "tekken.json")
_SPARE_TOKENS = 256
_PREVIEW_HEAD = 300  # characters
_PREVIEW_TAIL = 100


@dataclass(frozen=True)
class Samples:
    inputs: list[Inputs]  # each a batch of one
    cut: int
    skipped: int
    packed_from: int | None = None  # rows of the data
    per_source: tuple[int, ...] = ()
    notices: tuple[str, ...] = ()

    @property
    def tokens(self) -> int:
        return sum(each["input_ids"].numel() for each in self.inputs)

    def counts(self) -> dict[str, Any]:
        rows = len(self.inputs)
        counts = {"rows": rows, "tokens": self.tokens, "cut": self.cut, "skipped": self.skipped}
        packing = {} if self.packed_from is None else {"packed_from": self.packed_from}
        mix = {"rows_per_source": list(self.per_source)} if len(self.per_source) > 1 else {}
        return {**counts, **packing, **mix}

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
        self._folder = folder
        self._config = config
        self._trust = trust_remote_code
        self._notices: dict[str, None] = {}

    def encode(self, selection: Selection, length: int) -> Samples:
        """Cut each row to `length` tokens. With packing, rows are first joined to fill it."""
        encoded: list[Inputs] = []
        pending: list[int] = []  # the packed row that is being filled
        cut = 0
        skipped = selection.skipped
        used = [0] * selection.sources
        self._notices = dict.fromkeys(selection.notices)
        for row in selection.rows:
            if selection.pack_into and len(encoded) >= selection.pack_into:
                break
            inputs = self._encode(row, length)
            ids = inputs["input_ids"]
            # An image cannot be cut, as its features would no longer match its tokens.
            if not ids.numel() or (row.images and self._image_tokens(ids[:, length:]).any()):
                skipped += 1
                continue
            used[row.source] += 1
            if selection.pack_into and not row.images:
                pending += ids[0].tolist()
                cut += len(pending) > length
                separator = self._separator(pending, row)
                pending += separator
                if len(pending) >= length:
                    encoded.append({"input_ids": torch.tensor([pending[:length]])})
                    pending = []
                continue
            cut += ids.shape[1] > length
            encoded.append(
                {k: v[:, :length].clone() if v.shape == ids.shape else v for k, v in inputs.items()}
            )
        if pending and len(encoded) < (selection.pack_into or 0):
            encoded.append({"input_ids": torch.tensor([pending[: len(pending) - len(separator)]])})
        if not encoded:
            raise InputError(
                f"no row is usable: each has no tokens, or an image that ends past {length} tokens"
            )
        packed_from = sum(used) if selection.pack_into else None
        return Samples(encoded, cut, skipped, packed_from, tuple(used), tuple(self._notices))

    def preview(self, samples: Samples) -> str:
        """The first row as the model sees it, special tokens included, on one short line."""
        ids = samples.inputs[0]["input_ids"][0].tolist()
        try:
            text = self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        except (InputError, KeyError, IndexError):  # rows of ids need no tokenizer that knows them
            text = " ".join(map(str, ids))
        if len(text) > _PREVIEW_HEAD + _PREVIEW_TAIL:
            text = f"{text[:_PREVIEW_HEAD]} [...] {text[-_PREVIEW_TAIL:]}"
        return f"first row ({len(ids)} tokens): {harmless(text)}"

    def small_examples(self, selection: Selection) -> list[Inputs]:
        """A short input with an image, if the data has any, for the check of replay."""
        row = next((row for row in selection.rows if row.images), None)
        if row is None:
            return []
        image = open_image(row.images[0], row.where).resize((64, 64))
        return [self._encode(Row(row.where, text="a picture", images=[image]))]

    def _encode(self, row: Row, length: int = 0) -> Inputs:
        try:
            if row.images:
                return self._with_images(row)
            if row.messages is not None:
                # The template writes the special tokens, so the tokenizer must not add its own.
                ids = self._tokenize(self._chat(row), length, special=False)
            else:
                ids = row.ids or self._tokenize(row.text or "", length, special=True)
        except InputError:
            raise
        except Exception as error:  # templates and processors raise what they like
            raise InputError(f"{row.where}: cannot be encoded: {error}") from error
        vocabulary = getattr(self._config.get_text_config(), "vocab_size", None)
        if ids and vocabulary and not 0 <= min(ids) <= max(ids) < vocabulary:
            raise InputError(f"{row.where}: token ids must be from 0 to {vocabulary - 1}")
        return {"input_ids": torch.tensor([ids], dtype=torch.long)}

    def _tokenize(self, text: str, length: int, special: bool) -> list[int]:
        """Of a long text, tokenize only so much that the rest cannot change the first `length`."""
        enough = 2 * length + _SPARE_TOKENS
        taken = 8 * enough
        while True:
            ids = self._tokenizer(text[:taken], add_special_tokens=special, verbose=False)
            if taken >= len(text) or len(ids["input_ids"]) >= enough:
                return ids["input_ids"]
            taken *= 4

    def _separator(self, ids: list[int], row: Row) -> list[int]:
        """The end-of-text token after a packed row, unless it has one. Templates write theirs."""
        if row.messages is not None:
            return []
        end = getattr(self._config.get_text_config(), "eos_token_id", None)
        if row.text is not None and self._tokenizer.eos_token_id is not None:
            end = self._tokenizer.eos_token_id
        ends = [] if end is None else [end] if isinstance(end, int) else list(end)
        return [] if ids[-1] in ends else ends[:1]

    def _chat(self, row: Row) -> str:
        if not self._tokenizer.chat_template:
            raise InputError(f"{row.where}: the model has no chat template; give rows of text")
        return render(self._tokenizer, row.messages or [], row.tools, self._notices.setdefault)

    def _with_images(self, row: Row) -> Inputs:
        processor = self._processor
        marker = str(getattr(processor, "boi_token", None) or getattr(processor, "image_token", ""))
        text = row.text
        if text is not None and not (marker and marker in text):
            if processor.chat_template:
                row = replace(row, messages=[{"role": "user", "content": text}])
                text = None
            else:
                text = f"{marker * len(row.images)}\n{text}"
        if text is None:
            turns = with_image_parts(row.messages or [], len(row.images))
            text = processor.apply_chat_template(turns, tokenize=False)
        start = processor.tokenizer.bos_token
        made = processor(
            text=[text],
            images=[[open_image(image, row.where) for image in row.images]],
            add_special_tokens=not (start and text.startswith(start)),
            return_tensors="pt",
        )
        return {name: value for name, value in made.items() if isinstance(value, Tensor)}

    def _image_tokens(self, ids: Tensor) -> Tensor:
        token = getattr(self._config, "image_token_id", None)
        return torch.ones_like(ids, dtype=torch.bool) if token is None else ids == token

    @cached_property
    def _tokenizer(self) -> Any:
        # Without its files transformers makes an empty tokenizer, and says nothing.
        if not any(any(self._folder.glob(pattern)) for pattern in _TOKENIZER_FILES):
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
