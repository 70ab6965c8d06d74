"""Conversations: reading turns as datasets store them, and rendering them with a chat template."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from orchestrator.data.cells import parse_cell
from orchestrator.data.images import find_image
from orchestrator.data.text import Where
from workers.errors import InputError, some

Message = dict[str, Any]
Notice = Callable[[str], object]
REASONING = ("reasoning_content", "reasoning", "thinking")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
    "human": "user",
}
_FIELDS = {"role", "content", "from", "value", "tool_calls", *REASONING}


def is_turn(value: Any) -> bool:
    names = {str(name).strip().lower() for name in value} if isinstance(value, Mapping) else set()
    return {"from", "value"} <= names or ("role" in names and bool(names & (_FIELDS - {"role"})))


def read_turns(turns: Any, images: list[Any], folder: Path, where: Where) -> list[Message]:
    """Images named inside the turns are moved to `images`."""
    if not isinstance(turns, list | tuple) or not all(isinstance(turn, Mapping) for turn in turns):
        raise InputError(f"{where}: messages must be a list of turns with a role and content")
    return [_message(turn, images, folder, where) for turn in turns]


def is_nonempty(message: Message) -> bool:
    content = message["content"]
    spoken = content.strip() if isinstance(content, str) else content
    return bool(spoken) or any(message.get(name) for name in ("tool_calls", *REASONING))


def _message(turn: Any, images: list[Any], folder: Path, where: Where) -> Message:
    message = {
        plain if (plain := str(name).strip().lower()) in _FIELDS else name: value
        for name, value in turn.items()
    }
    role = message.pop("from", None) or message.get("role")
    if not isinstance(role, str):
        raise InputError(f"{where}: a turn has no role; it has {some(map(str, turn), 8)}")
    stored = [name for name in ("content", "value", "text") if name in message]
    message = {name: value for name, value in message.items() if value is not None}
    if not stored and message.keys() - {"role"} and not message.keys() & (_FIELDS - {"role"}):
        raise InputError(f"{where}: a turn has no content; it has {some(map(str, turn), 8)}")
    content = next((message.pop(name) for name in stored if name in message), "")
    if not isinstance(content, str) and isinstance(parts := parse_cell(content), list):
        content = [_part(each, images, folder, where) for each in parts]
    message |= {"role": _ROLES.get(role.strip().lower(), role), "content": content}
    if calls := parse_cell(message.pop("tool_calls", None)):
        message["tool_calls"] = calls
    if role == "function_call" and isinstance(call := parse_cell(content), dict | list):
        calls = call if isinstance(call, list) else [call]
        made = [{"type": "function", "function": each} for each in calls]
        message |= {"role": "assistant", "content": "", "tool_calls": made}
    return message


def _part(part: Any, images: list[Any], folder: Path, where: Where) -> Any:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind in ("video", "audio"):
        raise InputError(f"{where}: {kind} cannot be used for calibration; text and images can")
    if kind not in ("image", "image_url"):
        return part
    named = next((part[k] for k in ("image", "path", "url", "image_url") if part.get(k)), None)
    if named is not None:
        images.append(find_image(named, folder, where))
    return {"type": "image"}


def render(tokenizer: Any, stored: list[Message], tools: Any, notice: Notice) -> str:
    """Turns go in as they are stored, and in a simpler form if the template cannot take that."""
    template = str(tokenizer.chat_template)
    messages = [_with_reasoning(each, template, notice) for each in stored]
    if tools and "tools" not in template:
        notice("the model's chat template has no place for tools, so they are left out")

    def write(turns: list[Message]) -> str:
        return tokenizer.apply_chat_template(turns, tools=tools, tokenize=False)

    simplified = [_simplified(each) for each in messages]
    try:
        text = write(messages)
    except Exception:  # templates raise what they like
        return write(simplified)
    # A template that expects strings may print a list of parts as Python would, without failing.
    parts = [each["content"] for each in messages if isinstance(each["content"], list)]
    return write(simplified) if any(each and str(each) in text for each in parts) else text


def with_image_parts(stored: list[Message], images: int) -> list[Message]:
    """The turns with content as parts. Images with no place get one in the first user turn."""
    messages = []
    for message in stored:
        content = message.get("content") or ""
        parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
        messages.append({**message, "content": list(parts)})
    placed = sum(part.get("type") == "image" for each in messages for part in each["content"])
    first = next((each for each in messages if each["role"] == "user"), messages[0])
    first["content"][:0] = [{"type": "image"}] * (images - placed)
    return messages


def _with_reasoning(message: Message, template: str, notice: Notice) -> Message:
    """Copy a turn's reasoning to the field that this template reads."""
    reasoning = next((message[name] for name in REASONING if message.get(name)), None)
    if reasoning is None:
        return message
    read = [name for name in REASONING if re.search(rf"""[.'"]{name}\b""", template)]
    if not read:
        notice("the model's chat template has no place for reasoning, so it is left out")
    if any(message.get(name) for name in read):
        return message
    return message | dict.fromkeys(read, reasoning)


def _simplified(message: Message) -> Message:
    """Text parts as one string, and a call's arguments as an object instead of JSON."""
    if isinstance(content := message["content"], list):
        texts = [part.get("text") if isinstance(part, dict) else part for part in content]
        if all(isinstance(text, str) for text in texts):
            message = message | {"content": "\n".join(map(str, texts))}
    if isinstance(calls := message.get("tool_calls"), list):
        message = message | {"tool_calls": [_parsed_call(call) for call in calls]}
    return message


def _parsed_call(call: Any) -> Any:
    try:
        function = call["function"]
        return call | {"function": function | {"arguments": json.loads(function["arguments"])}}
    except (KeyError, TypeError, ValueError):
        return call
