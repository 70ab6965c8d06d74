"""Encoding one row as the model's inputs: token ids, and tensors for its images."""

import itertools
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from orchestrator.data.chat.forms import Chat
from orchestrator.data.chat.template import Rejected, Template, answer_spans
from orchestrator.data.chat.turns import with_image_parts
from orchestrator.data.forms import Row
from orchestrator.data.images import open_image
from orchestrator.data.masks import align_mask, mask_of_spans
from workers.errors import InputError

Inputs = dict[str, Tensor]
_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model", "tekken.json")
_SPARE_TOKENS = 256


@dataclass(frozen=True)
class Encoded:
    inputs: Inputs  # a batch of one, not yet cut
    mask: list[bool] | None = None  # true at the tokens that count
    remarks: tuple[str, ...] = ()
    revised: bool = False  # whether the first release may have given other tokens

    @property
    def ids(self) -> list[int]:
        return self.inputs["input_ids"][0].tolist()


class RowEncoder:
    """Tokenizes rows. The tokenizer and the processor are loaded only if some row needs them."""

    def __init__(self, folder: Path, config: Any, trust_remote_code: bool, day: date) -> None:
        self._folder = folder
        self._config = config
        self._trust = trust_remote_code
        self._day = day

    def close(self) -> None:
        """End the templates' processes. A later row starts them again."""
        for name in ("_template", "_image_template"):
            if template := vars(self).pop(name, None):
                template.close()

    def encode(self, row: Row, length: int, masked: bool) -> Encoded:
        """Encode a row, of which at least the first `length` tokens are exact.

        With `masked`, the result has the row's own loss mask, or else one for its answers.
        """
        answers = masked and row.mask is None
        try:
            if row.images:
                encoded = self._with_images(row, length, answers)
            elif row.messages is not None:
                encoded = self._chat(row, length, answers)
            else:
                encoded = Encoded(_as_inputs(row.ids)) if row.ids else self._text(row, length)
        except (InputError, Rejected):
            raise
        except Exception as error:  # tokenizers and processors raise what they like
            raise InputError(f"{row.where}: cannot be encoded: {error}") from error
        ids = encoded.ids
        vocabulary = getattr(self._config.get_text_config(), "vocab_size", None)
        if ids and vocabulary and not row.images and not 0 <= min(ids) <= max(ids) < vocabulary:
            raise InputError(f"{row.where}: token ids must be from 0 to {vocabulary - 1}")
        if not masked or row.mask is None:
            return encoded
        is_partial = not row.ids and min(len(ids), len(row.mask)) >= _tokens_needed(length)
        if len(row.mask) != len(ids) and not is_partial:
            raise InputError(
                f"{row.where}: its mask or labels must be a list with a number for each token"
            )
        return replace(encoded, mask=[bool(each) for each in row.mask[: len(ids)]])

    def separator(self, last: int, row: Row) -> list[int]:
        """Return the end-of-text token to put after a packed row, unless it already has one."""
        if row.messages is not None:
            return []
        end = getattr(self._config.get_text_config(), "eos_token_id", None)
        if row.text is not None and self.tokenizer.eos_token_id is not None:
            end = self.tokenizer.eos_token_id
        ends = [] if end is None else [end] if isinstance(end, int) else list(end)
        return [] if last in ends else ends[:1]

    def has_image_tokens(self, ids: list[int]) -> bool:
        token = getattr(self._config, "image_token_id", None)
        return bool(ids) if token is None else token in ids

    def _text(self, row: Row, length: int) -> Encoded:
        """Tokenize text. If it already begins with the start token, it gets no second one."""
        ids = self._tokenize(row.text or "", length, add_special_tokens=True)["input_ids"]
        start = self._start_tokens
        doubled = bool(start) and ids[: 2 * len(start)] == 2 * start
        return Encoded(_as_inputs(ids[len(start) :] if doubled else ids), revised=doubled)

    def _chat(self, row: Row, length: int, answers: bool) -> Encoded:
        if self._template is None:
            raise InputError(f"{row.where}: the model has no chat template; give rows of text")
        chat = Chat(row.messages or [], row.tools)
        return self._rendered(self._template, chat, length, answers)[1]

    def _rendered(
        self, template: Template, chat: Chat, length: int, answers: bool
    ) -> tuple[str, Encoded]:
        rendered = template.render(chat)
        # The template writes the special tokens, so the tokenizer must not add its own.
        encoding = self._tokenize(
            rendered.text,
            length,
            add_special_tokens=False,
            return_offsets_mapping=answers and self.tokenizer.is_fast,
        )
        mask = None
        if answers:
            spans = answer_spans(template, rendered)
            mask = mask_of_spans(self.tokenizer, rendered.text, encoding, spans, length)
        inputs = _as_inputs(encoding["input_ids"])
        return rendered.text, Encoded(inputs, mask, tuple(rendered.remarks), rendered.chat != chat)

    def _with_images(self, row: Row, length: int, answers: bool) -> Encoded:
        processor = self._processor
        marker = str(getattr(processor, "boi_token", None) or getattr(processor, "image_token", ""))
        text = row.text
        turns = row.messages
        if text is not None and not (marker and marker in text):
            if processor.chat_template:
                turns = [{"role": "user", "content": text}]
            else:
                text = f"{marker * len(row.images)}\n{text}"
        plain = Encoded({})
        if turns is not None:
            if not processor.chat_template:
                raise InputError(f"{row.where}: the processor has no chat template; give text")
            chat = Chat(with_image_parts(turns, len(row.images)), row.tools)
            answers = answers and row.messages is not None
            text, plain = self._rendered(self._image_template, chat, length, answers)
        start = processor.tokenizer.bos_token
        made = processor(
            text=[text],
            images=[[open_image(image, row.where) for image in row.images]],
            add_special_tokens=not (start and str(text).startswith(start)),
            return_tensors="pt",
        )
        inputs = {name: value for name, value in made.items() if isinstance(value, Tensor)}
        mask = plain.mask and align_mask(plain.mask, plain.ids, inputs["input_ids"][0].tolist())
        return Encoded(inputs, mask, plain.remarks, plain.revised or bool(row.tools))

    def _tokenize(self, text: str, length: int, **options: bool) -> Any:
        """Tokenize only enough of a long text that the rest cannot change the first `length`."""
        taken = 8 * _tokens_needed(length)
        while True:
            encoding = self.tokenizer(text[:taken], verbose=False, **options)
            if taken >= len(text) or len(encoding["input_ids"]) > _tokens_needed(length):
                return encoding
            taken *= 4

    @cached_property
    def tokenizer(self) -> Any:
        # Without its files transformers makes an empty tokenizer, and says nothing.
        if not any(any(self._folder.glob(pattern)) for pattern in _TOKENIZER_FILES):
            raise InputError(f"{self._folder} has no tokenizer; add one, or give rows of input_ids")
        return self._load(transformers.AutoTokenizer, "tokenizer")

    @cached_property
    def _start_tokens(self) -> list[int]:
        probe = self.tokenizer("a", return_special_tokens_mask=True)
        added = sum(itertools.takewhile(bool, probe["special_tokens_mask"]))
        return probe["input_ids"][:added]

    @cached_property
    def _template(self) -> Template | None:
        tokenizer = self.tokenizer
        if not tokenizer.chat_template:  # a multimodal model may keep it for its processor alone
            settings, _ = transformers.ProcessorMixin.get_processor_dict(self._folder)
            tokenizer.chat_template = settings.get("chat_template")
        return Template(tokenizer, self._day) if tokenizer.chat_template else None

    @cached_property
    def _image_template(self) -> Template:
        return Template(self._processor, self._day)

    @cached_property
    def _processor(self) -> Any:
        processor = self._load(transformers.AutoProcessor, "processor")
        if not hasattr(processor, "image_processor"):
            raise InputError(f"the data has images, but {self._folder} has no image processor")
        return processor

    def _load(self, auto_class: Any, what: str) -> Any:
        options: dict[str, Any] = {"trust_remote_code": self._trust}
        if self._trust and what == "tokenizer" and getattr(self._config, "auto_map", None):
            options["config"] = self._config  # else it imports the model's code, which may be stale
        try:
            return auto_class.from_pretrained(self._folder, **options)
        except Exception as error:
            raise InputError(f"cannot load the {what} of {self._folder}: {error}") from error


def _tokens_needed(length: int) -> int:
    return 2 * length + _SPARE_TOKENS


def _as_inputs(ids: list[int]) -> Inputs:
    return {"input_ids": torch.tensor([ids], dtype=torch.long)}
