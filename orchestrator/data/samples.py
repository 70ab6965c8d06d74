"""From the chosen rows to samples and micro-batches, with a count of all that is cut or skipped."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from orchestrator.base.secrets import escape_controls
from orchestrator.data.chat.template import Rejected
from orchestrator.data.encoder import Encoded, Inputs, RowEncoder
from orchestrator.data.images import open_image
from orchestrator.data.rows import Row, Selection
from workers.errors import InputError
from workers.model.replay import COUNTED, MARKS, PLACES
from workers.runtime.slabs import buffer_of

__all__ = ["Encoder", "Inputs", "Samples"]
_PREVIEW_HEAD = 300  # characters
_PREVIEW_TAIL = 100
_MOST_REPEATS = 0.1  # the share of rows that may repeat others with no warning
_REJECTED = "the chat template rejects the conversation, so the row is skipped"
_UNCOUNTED = "no token counts for --assistant-only within --seq-len, so the row is skipped"
_IMAGE_CUT = "an image ends past --seq-len, so the row is skipped"
_UNMARKED = "there are neither turns nor a mask for --assistant-only, so all tokens count"
_MASK_UNUSED = (
    "a loss_mask, assistant_masks, completion_mask or labels is not used, and all tokens count; "
    "see --assistant-only"
)
_SHORTEST_SHARE = 0.75  # of a micro-batch's longest row; a shorter row would waste too much


@dataclass(frozen=True)
class Samples:
    """Tokenized calibration rows, with counts of what was cut or skipped."""

    inputs: list[Inputs]  # each a batch of one
    cut: int
    skipped: int
    packed_from: int | None = None  # rows of the data
    per_source: tuple[int, ...] = ()
    notices: tuple[str, ...] = ()  # they go into the report, so they hold no text of the data
    masks: list[Tensor] | None = None  # for `assistant_only`: true at each row's tokens that count
    rejection: str | None = None  # the first, which may quote its row
    revised: bool = False  # whether the first release may have given other tokens

    @property
    def tokens(self) -> int:
        return sum(each["input_ids"].numel() for each in self.inputs)

    def with_masks(self) -> list[Inputs]:
        if self.masks is None:
            return self.inputs
        return [row | {COUNTED: mask} for row, mask in zip(self.inputs, self.masks, strict=True)]

    def distinct(self) -> tuple[int, int, int]:
        """Return the number of different rows, of their tokens, and of those that count."""
        rows = {_digest([row]): row for row in self.with_masks()}.values()
        tokens = sum(row["input_ids"].numel() for row in rows)
        counted = tokens if self.masks is None else sum(int(row[COUNTED].sum()) for row in rows)
        return len(rows), tokens, counted

    def counts(self) -> dict[str, Any]:
        rows = len(self.inputs)
        counts: dict[str, Any] = {"rows": rows, "tokens": self.tokens}
        counts |= {"cut": self.cut, "skipped": self.skipped}
        if self.masks is not None:
            counts["counted_tokens"] = sum(int(mask.sum()) for mask in self.masks)
        if self.packed_from is not None:
            counts["packed_from"] = self.packed_from
        if len(self.per_source) > 1:
            counts["rows_per_source"] = list(self.per_source)
        return counts

    def summary(self) -> str:
        counted = (
            "" if self.masks is None else f", of which {self.counts()['counted_tokens']} count"
        )
        left_out = f"{self.cut} cut, {self.skipped} skipped"
        return f"data: {len(self.inputs)} rows, {self.tokens} tokens{counted}; {left_out}"

    def digest(self) -> str:
        return _digest(self.with_masks())


@dataclass
class _RowCounts:
    """Running counts of the rows that were used, cut or skipped."""

    used: list[int]  # by source
    seen: int = 0
    cut: int = 0
    revised: bool = False
    rejection: str | None = None
    remarks: Counter[str] = field(default_factory=Counter)


class Encoder:
    """Turns selected rows into `Samples` with a model's tokenizer and chat template."""

    def __init__(self, folder: Path, config: Any, trust_remote_code: bool) -> None:
        self.day = date.today()  # for chat templates; a resumed run sets it before any row
        self._arguments = (folder, config, trust_remote_code)

    @cached_property
    def _rows(self) -> RowEncoder:
        return RowEncoder(*self._arguments, self.day)

    def encode(self, selection: Selection, length: int) -> Samples:
        """Cut each row to `length` tokens. With packing, rows are first joined to fill it."""
        tally = _RowCounts([0] * selection.sources)
        usable = self._usable(selection, length, tally)
        with closing(self._rows):
            if selection.pack_into:
                packed = self._packed(usable, length, tally)
                made = list(itertools.islice(packed, selection.pack_into))
            else:
                made = [_cut(encoded, length, tally) for _, encoded in usable]
        notices = [f"in {n} of {tally.seen} rows, {remark}" for remark, n in tally.remarks.items()]
        if 2 * tally.remarks[_REJECTED] > tally.seen:
            count = f"{tally.remarks[_REJECTED]} of {tally.seen} rows are rejected"
            raise InputError(f"{tally.rejection} ({count})")
        if not made:
            raise InputError(f"no row is usable: {'; '.join(notices) or 'none has any tokens'}")
        if tally.remarks[_UNMARKED] == tally.seen:
            raise InputError(
                "--assistant-only needs conversations, or rows with a loss_mask, assistant_masks "
                "or labels; this data has neither"
            )
        inputs = [each.inputs for each in made]
        notices += _shortage_notices(inputs, selection.asked, length)
        return Samples(
            inputs,
            tally.cut,
            skipped=selection.skipped + tally.seen - sum(tally.used),
            packed_from=sum(tally.used) if selection.pack_into else None,
            per_source=tuple(tally.used),
            notices=(*selection.notices, *(f"{selection.name}: {each}" for each in notices)),
            masks=[torch.tensor([_mask(each)]) for each in made] if selection.masked else None,
            rejection=tally.rejection,
            revised=tally.revised,
        )

    def preview(self, samples: Samples) -> str:
        """Show the first row as the model sees it. It quotes the data, so it must not be stored."""
        ids = samples.inputs[0]["input_ids"][0].tolist()
        counted = [False] * len(ids) if samples.masks is None else samples.masks[0][0].tolist()
        text = ""
        for counts, run in itertools.groupby(zip(ids, counted, strict=True), lambda each: each[1]):
            piece = self._decode([token for token, _ in run])
            text += f"«{piece}»" if counts else piece
        if len(text) > _PREVIEW_HEAD + _PREVIEW_TAIL:
            text = f"{text[:_PREVIEW_HEAD]} [...] {text[-_PREVIEW_TAIL:]}"
        marked = f", of which the {sum(counted)} in «» count" if any(counted) else ""
        rejection = f"\nskipped {samples.rejection}" if samples.rejection else ""
        return f"first row ({len(ids)} tokens{marked}): {escape_controls(text)}{rejection}"

    def small_examples(self, selection: Selection) -> list[Inputs]:
        """Return a short input with an image, if the data has any, for checking the model."""
        row = next((row for row in selection.rows if row.images), None)
        if row is None:
            return []
        image = open_image(row.images[0], row.where).resize((64, 64))
        try:
            return [self._rows.encode(Row(row.where, "a picture", images=[image]), 0, False).inputs]
        except Rejected as error:
            raise InputError(f"{row.where}: {error}") from error
        finally:
            self._rows.close()

    def _usable(
        self, selection: Selection, length: int, tally: _RowCounts
    ) -> Iterator[tuple[Row, Encoded]]:
        for row in selection.rows:
            tally.seen += 1
            try:
                encoded = self._rows.encode(row, length, selection.masked)
            except Rejected as error:
                tally.remarks[_REJECTED] += 1
                tally.rejection = tally.rejection or escape_controls(
                    f"{row.where}: {str(error)[:300]}"
                )
                continue
            tally.revised |= row.revised or encoded.revised
            tally.remarks.update(encoded.remarks)
            if selection.masked and encoded.mask is None:
                tally.remarks[_UNMARKED] += 1
            elif not selection.masked and row.mask is not None and set(row.mask) != {1}:
                tally.remarks[_MASK_UNUSED] += 1
            # An image cannot be cut, as its features would no longer match its tokens.
            if row.images and self._rows.has_image_tokens(encoded.ids[length:]):
                tally.remarks[_IMAGE_CUT] += 1
            elif encoded.mask and not any(encoded.mask[:length]):
                tally.remarks[_UNCOUNTED] += 1
            elif encoded.inputs["input_ids"].numel():
                tally.used[row.source] += 1
                yield row, encoded

    def _packed(
        self, usable: Iterator[tuple[Row, Encoded]], length: int, tally: _RowCounts
    ) -> Iterator[Encoded]:
        ids: list[int] = []  # of the packed row that is being filled
        mask: list[bool] = []
        end = 0  # of the last row in it, before its separator
        for row, encoded in usable:
            if row.images:
                yield _cut(encoded, length, tally)
                continue
            ids += encoded.ids
            mask += _mask(encoded)
            end = len(ids)
            tally.cut += end > length
            ids += self._rows.separator(ids[-1], row)
            mask += mask[-1:] * (len(ids) - end)
            if len(ids) >= length:
                yield Encoded({"input_ids": torch.tensor([ids[:length]])}, mask[:length])
                ids = []
                mask = []
        if ids:
            yield Encoded({"input_ids": torch.tensor([ids[:end]])}, mask[:end])

    def _decode(self, ids: list[int]) -> str:
        try:
            return self._rows.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        except (InputError, KeyError, IndexError):  # rows of ids need no tokenizer that knows them
            return " ".join(map(str, ids))


def _mask(encoded: Encoded) -> list[bool]:
    return encoded.mask or [True] * encoded.inputs["input_ids"].numel()


def _cut(encoded: Encoded, length: int, tally: _RowCounts) -> Encoded:
    shape = encoded.inputs["input_ids"].shape
    tally.cut += shape[1] > length
    inputs = {
        k: v[:, :length].clone() if v.shape == shape else v for k, v in encoded.inputs.items()
    }
    return Encoded(inputs, encoded.mask and encoded.mask[:length])


def _shortage_notices(inputs: list[Inputs], asked: int | None, length: int) -> list[str]:
    """Warn of few or repeated rows, which leave the Hessians short of rank with no error."""
    if asked is None:
        return []
    notices = []
    if len(inputs) < asked:
        notices.append(f"it gives only {len(inputs)} rows of the {asked} that --samples asks for")
    repeats = len(inputs) - len({_digest([each]) for each in inputs})
    if repeats > _MOST_REPEATS * len(inputs):
        notices.append(
            f"{repeats} of {len(inputs)} rows are identical to an earlier one in their first "
            f"{length} tokens, so they add nothing"
        )
    return notices


def _digest(rows: list[Inputs]) -> str:
    digest = hashlib.sha256()
    for inputs in rows:
        for name, tensor in sorted(inputs.items()):
            digest.update(f"{name}{tuple(tensor.shape)}".encode())
            digest.update(buffer_of(tensor))
    return digest.hexdigest()


def default_batch_tokens(device: str, hidden: int | None = None) -> int:
    """Return the default micro-batch size in tokens.

    On a CPU, a model with a narrow `hidden` state needs more tokens to repay each call's overhead.
    """
    if device != "cpu":
        return 8192
    return next((tokens for tokens in (4096, 2048) if hidden and tokens * hidden <= 1 << 22), 1024)


def micro_batches(samples: Samples, tokens: int, pad: bool, placed: bool = False) -> list[Inputs]:
    """Group rows of similar length into micro-batches, padded on the right.

    Args:
        samples: The tokenized rows.
        tokens: The most tokens in a micro-batch, padding included.
        pad: Whether the model allows padding. If not, only rows of equal length are grouped.
        placed: Whether to give each token an index that does not depend on the grouping.
    """
    every = _with_places(samples.with_masks()) if placed else samples.with_masks()
    alone = [row for row in every if row.keys() - {"input_ids", *MARKS}]
    rows = [row for row in every if not row.keys() - {"input_ids", *MARKS}]
    groups: list[list[Inputs]] = []
    for row in sorted(rows, key=_length, reverse=True):
        longest = _length(groups[-1][0]) if groups else 0
        alike = _length(row) >= longest * (_SHORTEST_SHARE if pad else 1)
        if groups and alike and (len(groups[-1]) + 1) * longest <= tokens:
            groups[-1].append(row)
        else:
            groups.append([row])
    return alone + [_padded(group) for group in groups]


def held_out(count: int) -> range:
    """Choose an eighth of `count` micro-batches, of medium length, to validate tuning on."""
    return range(count // 2, count // 2 + max(1, count // 8))


def _with_places(rows: list[Inputs]) -> list[Inputs]:
    lengths = list(map(_length, rows))
    places = torch.arange(sum(lengths), dtype=torch.int32).split(lengths)
    return [row | {PLACES: own[None].clone()} for row, own in zip(rows, places, strict=True)]


def _length(row: Inputs) -> int:
    return row["input_ids"].shape[1]


def _padded(group: list[Inputs]) -> Inputs:
    ids = [row["input_ids"][0] for row in group]
    batch = {
        # Padding repeats a real token, as the pad token may be missing or mean something.
        "input_ids": pad_sequence(ids, batch_first=True, padding_value=int(ids[0][-1])),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
    }
    for mark in sorted(MARKS & group[0].keys()):
        batch[mark] = pad_sequence([row[mark][0] for row in group], batch_first=True)
    return batch
