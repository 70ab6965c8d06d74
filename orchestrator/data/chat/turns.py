"""Reading a conversation's turns in the many ways that datasets store them."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from orchestrator.data.images import find_image
from orchestrator.data.records import parse_cell
from orchestrator.data.text import Where
from workers.errors import InputError, some

Message = dict[str, Any]
REASONING = ("reasoning_content", "reasoning", "thinking")
_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLES = {
    **{role: role for role in _USUAL_ROLES},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
    "human": "user",
}
_BESIDE_CONTENT = ("tool_calls", "function_call", *REASONING)
_FIELDS = {"role", "content", "from", "value", *_BESIDE_CONTENT}
_STUB = 100  # characters; no role, id or function's name is longer


def read_turns(turns: Any, images: list[Any], folder: Path, where: Where) -> list[Message]:
    """Normalize stored turns. Images that they name are appended to `images`."""
    if not isinstance(turns, list | tuple) or not all(isinstance(turn, Mapping) for turn in turns):
        raise InputError(f"{where}: messages must be a list of turns with a role and content")
    return [_message(turn, images, folder, where) for turn in turns]


def is_turn(value: Any) -> bool:
    """Whether a value has the fields of a turn, in OpenAI's or ShareGPT's format."""
    names = {str(name).strip().lower() for name in value} if isinstance(value, Mapping) else set()
    return {"from", "value"} <= names or ("role" in names and bool(names & (_FIELDS - {"role"})))


def has_known_role(turn: Mapping[Any, Any]) -> bool:
    roles = (value for name, value in turn.items() if str(name).strip().lower() in ("role", "from"))
    return any(str(role).strip().lower() in _ROLES for role in roles)


def is_nonempty(message: Message) -> bool:
    """Whether a turn has any content, calls or reasoning."""
    content = message["content"]
    spoken = content.strip() if isinstance(content, str) else content
    return bool(spoken) or any(message.get(name) for name in _BESIDE_CONTENT)


def with_image_parts(stored: list[Message], images: int) -> list[Message]:
    """Convert content to parts. Images that no turn refers to go in the first user turn."""
    messages = []
    for message in stored:
        content = message.get("content") or ""
        parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
        messages.append({**message, "content": list(parts)})
    placed = sum(each["content"].count({"type": "image"}) for each in messages)
    first = next((each for each in messages if each["role"] == "user"), messages[0])
    first["content"][:0] = [{"type": "image"}] * (images - placed)
    return messages


def calls_of(turn: Message) -> list[Message]:
    """Return the tool calls as `{"type": "function", "function": {"name", "arguments"}}`."""
    stored = turn.get("tool_calls") or parse_cell(turn.get("function_call")) or []
    calls = []
    for call in map(parse_cell, stored if isinstance(stored, list | tuple) else [stored]):
        call = dict(call) if isinstance(call, Mapping) else {"name": call}
        if not isinstance(function := parse_cell(call.get("function")), Mapping):
            function = {k: v for k, v in call.items() if k not in ("id", "type")}
            call = {k: v for k, v in call.items() if k == "id"}
        function = dict(function)
        arguments = (
            function["arguments"] if "arguments" in function else function.pop("parameters", None)
        )
        function["arguments"] = parse_cell(arguments) or {}
        calls.append(call | {"type": "function", "function": function})
    return calls


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Return a copy of nested data with `change` applied to each string but the keys."""
    if isinstance(value, Mapping):
        return {key: map_strings(each, change) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


def truncate_turns(turns: list[Message], characters: int, keeps_turns: bool) -> list[Message]:
    """Keep the first `characters` of a conversation, and stubs from the last user turn on.

    The stubs stay because templates may render a turn differently when it is the last.
    """
    left = characters

    def cut(text: str) -> str:
        nonlocal left
        text = text[: max(left, _STUB)]
        left -= len(text)
        return text

    last = max((at for at, turn in enumerate(turns) if turn["role"] == "user"), default=0)
    kept = []
    skipping = False
    for at, turn in enumerate(turns):
        skipping = at < last and (skipping or (left <= 0 and turn["role"] == "user"))
        if keeps_turns or not skipping:
            calls = calls_of(turn)  # parsed first, as JSON cannot be cut
            kept.append(map_strings(turn | {"tool_calls": calls} if calls else turn, cut))
    return kept


def _message(turn: Any, images: list[Any], folder: Path, where: Where) -> Message:
    if len(turn) == 2 and turn.get("role") in _USUAL_ROLES and type(turn.get("content")) is str:
        return {"role": turn["role"], "content": turn["content"]}  # most turns, and much faster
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
    """Return a part of a turn's content. An image goes to `images`, and leaves a placeholder."""
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind in ("video", "audio"):
        raise InputError(f"{where}: {kind} cannot be used for calibration; text and images can")
    if kind not in ("image", "image_url"):
        return part
    named = next((part[k] for k in ("image", "path", "url", "image_url") if part.get(k)), None)
    if named is not None:
        images.append(find_image(named, folder, where))
    return {"type": "image"}
