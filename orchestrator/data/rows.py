"""`select_rows`: draws from each source and mixes them by weight. It needs no tokenizer."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.base.settings import Evaluation, Sampling
from orchestrator.data.draw import Quota, RowSampler
from orchestrator.data.forms import Row
from orchestrator.data.records import ReadRequest
from orchestrator.data.sources import Mix, Source, local_paths, open_source, sources_of
from workers.errors import InputError

__all__ = ["Mix", "Row", "Selection", "Source", "local_paths", "select_rows"]


@dataclass(frozen=True)
class Selection:
    """The rows that were chosen from all sources, before tokenization."""

    rows: list[Row]
    skipped: int  # empty rows among those read
    pack_into: int | None = None  # how many full rows to make of these
    sources: int = 1
    notices: tuple[str, ...] = ()
    name: str = "the data"  # for notices
    asked: int | None = None  # rows to calibrate on; an evaluation makes do with any number
    masked: bool = False  # whether only the answers' tokens count, or those that a mask marks


def select_rows(source: Any, sampling: Sampling) -> Selection:
    """Choose the first usable rows, or a seeded random sample. Only those stay in memory.

    Args:
        source: A path, a Hub name, a Python object with rows, a `Source` or a `Mix`.
        sampling: How many rows to choose, and how.
    """
    sources = sources_of(source)
    quota = Quota(sampling)
    if not sources:
        raise InputError("the mix has no sources")
    requests = [_request(each, at, len(sources), sampling) for at, each in enumerate(sources)]
    draws = [
        RowSampler(open_source(each.data, request), request, quota)
        for each, request in zip(sources, requests, strict=True)
    ]
    with ExitStack() as stack:
        streams: list[Iterator[Row]] = []
        for at, draw in enumerate(draws):
            seed: int | str = f"{sampling.seed} {at}" if at else sampling.seed
            chosen = draw.at_random(seed) if sampling.shuffle else draw.first()
            streams.append(stack.enter_context(closing(chosen)))
        rows, exhausted = _interleave(streams, [each.weight for each in sources], quota)
    _require_options_applied(sources, requests, sampling)
    for at in exhausted:
        count = sum(row.source == at for row in rows)
        if not count:
            data = sources[at].data
            name = data if isinstance(data, str | os.PathLike) else requests[at].name
            cause = f"{draws[at].skipped} empty" if draws[at].skipped else "it has no rows at all"
            raise InputError(f"{name} has no usable rows ({cause})")
        if len(exhausted) < len(sources):
            requests[at].notice(f"it has only {count} rows; past them, the others fill in")
    return Selection(
        rows,
        skipped=sum(draw.skipped for draw in draws),
        pack_into=sampling.samples if sampling.pack else None,
        sources=len(sources),
        notices=tuple(notice for request in requests for notice in request.notices),
        name=requests[0].name if len(requests) == 1 else "the data",
        asked=None if isinstance(sampling, Evaluation) else sampling.samples,
        masked=sampling.assistant_only,
    )


def _request(source: Source, at: int, among: int, sampling: Sampling) -> ReadRequest:
    unnamed = among > 1 and not isinstance(source.data, str | os.PathLike)
    return ReadRequest(
        f"source {at + 1}" if unnamed else source.name,
        column=source.column or sampling.column,
        config=source.config or sampling.data_config,
        split=source.split or sampling.split,
        format=source.format,
        encoding=source.encoding,
    )


def _interleave(
    streams: list[Iterator[Row]], weights: list[float], quota: Quota
) -> tuple[list[Row], list[int]]:
    """Mix streams so that every prefix keeps the weights. Also return those that ran out."""
    rows: list[Row] = []
    given = [0] * len(streams)
    left = list(range(len(streams)))
    exhausted = []
    while left and sum(given) < quota.total:
        at = min(left, key=lambda each: (given[each] + 0.5) / weights[each])
        if (row := next(streams[at], None)) is None:
            left.remove(at)
            exhausted.append(at)
        else:
            rows.append(replace(row, source=at) if at else row)
            given[at] += quota.units(row)
    return rows, exhausted


def _require_options_applied(
    sources: list[Source], requests: list[ReadRequest], sampling: Sampling
) -> None:
    """Refuse an option that had no effect. A shared one must apply to at least one source."""
    shared = {"config": sampling.data_config, "split": sampling.split}
    for option in (*shared, "format", "encoding"):
        for_all = shared.get(option)
        used = any(option in request.applied for request in requests)
        for source, request in zip(sources, requests, strict=True):
            own = getattr(source, option)
            if (own and option not in request.applied) or (for_all and not used):
                raise InputError(f"{request.name} has no {option} {own or for_all!r} to choose")
