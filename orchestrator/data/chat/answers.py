"""Where the assistant's answers lie in a rendered conversation."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from orchestrator.data.chat.marks import MARK, mark
from orchestrator.data.chat.template import Rejected, Rendered, Template
from orchestrator.data.chat.turns import Message
from orchestrator.data.masks import common_prefix_length

_OPEN_TAG = re.compile(r"<[^<>]*\Z")  # what two different tags have in common
_OTHER = mark(0)


def answer_spans(template: Template, rendered: Rendered) -> Iterator[tuple[int, int]]:
    """Yield the character spans of the assistant's answers, in order. Each costs two renderings.

    An answer is what `{% generation %}` encloses. Without that, it runs from where any other answer
    would be written differently to the end of its turn, so it has its reasoning and its calls.
    """
    if (spans := template.generation_spans(rendered.chat)) is not None:
        yield from spans
        return
    # Only a mark's first place, as a tool's result may repeat the name in its call.
    places: dict[str, re.Match[str]] = {}
    for place in MARK.finditer(rendered.marked_text):
        places.setdefault(place[0], place)
    for at, turn in enumerate(rendered.marked_chat.turns):
        own = set(MARK.findall(str(turn))) if turn["role"] == "assistant" else ()
        if found := [place for each, place in places.items() if each in own]:
            start = _start(template, rendered, at, found[0])
            end = _end(template, rendered, at, found[-1])
            yield _real_position(rendered, start), _real_position(rendered, end)


def _start(template: Template, rendered: Rendered, at: int, first: re.Match[str]) -> int:
    """Find where turn `at` begins, by rendering it again with another answer.

    The two are compared from the previous mark, as templates may rewrite earlier turns.
    """
    turns = rendered.marked_chat.turns
    as_parts = isinstance(turns[at]["content"], list)
    other = {
        "role": "assistant",
        "content": [{"type": "text", "text": _OTHER}] if as_parts else _OTHER,
    }
    before, found, _ = _render_prefix(template, rendered, [*turns[:at], other]).partition(_OTHER)
    head = rendered.marked_text[: first.start()]
    if not found:
        return len(head)
    gap = MARK.split(head)[-1]
    header = gap[: common_prefix_length(gap, MARK.split(before)[-1])]
    return len(head) - len(gap) + len(_OPEN_TAG.sub("", header))


def _end(template: Template, rendered: Rendered, at: int, last: re.Match[str]) -> int:
    """Find where turn `at` ends, by rendering the conversation again with it as the last turn."""
    turns = rendered.marked_chat.turns[: at + 1]
    after = _render_prefix(template, rendered, turns).partition(last[0])[2]
    rest = rendered.marked_text[last.end() :]
    shared = rest[: common_prefix_length(after, rest)]
    if _OPEN_TAG.search(shared) and ">" not in shared:  # a last turn ends with another tag
        return last.end() + rest.find(">") + 1
    return last.end() + len(_OPEN_TAG.sub("", shared))


def _render_prefix(template: Template, rendered: Rendered, turns: list[Message]) -> str:
    """Render these turns, or return an empty string if the template refuses to end there."""
    with suppress(Rejected):
        return template.write(replace(rendered.marked_chat, turns=turns))
    return ""


def _real_position(rendered: Rendered, place: int) -> int:
    """Map a position in the marked text to the real text, which may differ on one side of it."""
    before = MARK.sub("", rendered.marked_text[:place])
    if rendered.text.startswith(before):
        return len(before)
    after = MARK.sub("", rendered.marked_text[place:])
    if rendered.text.endswith(after):
        return len(rendered.text) - len(after)
    raise Rejected("its answers cannot be found in what the chat template makes of it")
