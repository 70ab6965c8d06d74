"""Rendering a conversation with the model's chat template."""

import json
import re
from collections.abc import Callable
from typing import Any

from orchestrator.data.forms import Row
from orchestrator.data.turns import REASONING, Message


def render(tokenizer: Any, row: Row, notice: Callable[[str], object]) -> str:
    """Turns go in as they are stored, and in a simpler form if the template cannot take that."""
    template = str(tokenizer.chat_template)
    messages = [_with_reasoning(each, template, notice) for each in row.messages or ()]
    if row.tools and "tools" not in template:
        notice("the model's chat template has no place for tools, so they are left out")

    def write(turns: list[Message]) -> str:
        return tokenizer.apply_chat_template(turns, tools=row.tools, tokenize=False)

    simplified = [_simplified(each) for each in messages]
    if simplified == messages:
        return write(messages)
    try:
        text = write(messages)
    except Exception:  # templates raise what they like
        return write(simplified)
    # A template that expects strings may print a list of parts as Python would, without failing.
    parts = [each["content"] for each in messages if isinstance(each["content"], list)]
    return write(simplified) if any(each and str(each) in text for each in parts) else text


def with_image_parts(row: Row) -> list[Message]:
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


def _with_reasoning(message: Message, template: str, notice: Callable[[str], object]) -> Message:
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
