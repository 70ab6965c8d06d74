"""Marks around each text of a conversation, which show whether and where a template writes it.

Searching for the text itself would find a short one anywhere, and miss one that was escaped.
"""

import re
from collections.abc import Mapping
from typing import Any

from orchestrator.data.chat.forms import Chat, has_parts
from orchestrator.data.chat.turns import REASONING, Message, map_strings

MARK = re.compile(r"~\^\d+\^~")  # JSON, HTML and a change of case all leave it as it is
_TAG = re.compile(r"""(<[^<>\s'"]{1,30}>|\[/?[A-Z_]{1,30}\])""")
_ROLES = ("system", "developer", "user", "assistant")


def mark(number: int) -> str:
    return f"~^{number}^~"


class Marked:
    """A copy of a conversation with marks around its texts. `kinds` describes each mark."""

    def __init__(self, chat: Chat, template: str) -> None:
        self.kinds: dict[str, str] = {}
        self._template = template
        tools = chat.tools and [self._tool(tool) for tool in chat.tools]
        self.chat = Chat([self._turn(turn) for turn in chat.turns], tools)

    def missing_from(self, text: str) -> list[str]:
        found = set(MARK.findall(text))
        return [kind for each, kind in self.kinds.items() if each not in found]

    def _turn(self, turn: Message) -> Message:
        # A notice may not repeat a role that the data made up.
        kind = f"{turn['role']} turns" if turn["role"] in _ROLES else "turns of other roles"
        kind = "tools' results" if turn["role"] == "tool" else kind
        marked = dict(turn)
        if has_parts(turn):
            marked["content"] = [self._part(part, kind) for part in turn["content"]]
        elif isinstance(turn["content"], int | float):
            marked["content"] = self._all(str(turn["content"]), kind)
        else:
            marked["content"] = self._all(turn["content"], kind)
        if REASONING[0] in turn:
            marked[REASONING[0]] = self._all(turn[REASONING[0]], "reasoning")
        if "tool_calls" in turn:
            marked["tool_calls"] = [
                call
                | {"function": self._fields(call["function"], "tool calls", "name", "arguments")}
                for call in turn["tool_calls"]
            ]
        return marked

    def _part(self, part: Mapping[str, Any], kind: str) -> Message:
        if part.get("type") == "text":
            return self._fields(part, kind, "text")
        return self._fields(part, "parts other than text", *(k for k in part if k != "type"))

    def _tool(self, tool: Any) -> Any:
        if not isinstance(tool, Mapping):
            return tool
        if isinstance(tool.get("function"), Mapping):
            return {**tool, "function": self._tool(tool["function"])}
        return self._fields(tool, "tools", "name", "description")

    def _fields(self, value: Mapping[str, Any], kind: str, *names: str) -> Message:
        return {k: self._all(each, kind) if k in names else each for k, each in value.items()}

    def _all(self, value: Any, kind: str) -> Any:
        return map_strings(value, lambda text: self._text(text, kind))

    def _text(self, text: str, kind: str) -> str:
        """Mark a text inside its whitespace and tags, as templates trim and split it at those."""
        pieces = []
        start = 0
        for tag in (tag for tag in _TAG.finditer(text) if tag[0] in self._template):
            ends_thought = "/" in tag[0] and "think" in tag[0].lower()
            before = text[start : tag.start()]
            pieces += [self._between_marks(before, "reasoning" if ends_thought else kind), tag[0]]
            start = tag.end()
        return "".join(pieces) + self._between_marks(text[start:], kind)

    def _between_marks(self, text: str, kind: str) -> str:
        if not (inner := text.strip()):
            return text
        first = mark(len(self.kinds) + 1)
        last = mark(len(self.kinds) + 2)
        self.kinds[first] = self.kinds[last] = kind
        return text.replace(inner, first + inner + last, 1)
