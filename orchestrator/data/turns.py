"""Converting chat turns, however a dataset stores them, to what chat templates take."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.data.cells import parse_cell
from orchestrator.data.images import find_image
from orchestrator.data.text import Where
from workers.errors import InputError, some

Message = dict[str, Any]
REASONING = ("reasoning_content", "reasoning", "thinking")
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
    "bot": "assistant",
    "ai": "assistant",
    "observation": "tool",
    "function_response": "tool",
} | {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_FIELDS = {"role", "content", "from", "value", "tool_calls", *REASONING}


def is_turn(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    names = {str(name).strip().lower() for name in value}
    return {"from", "value"} <= names or ("role" in names and bool(names & (_FIELDS - {"role"})))


def read_turns(turns: Any, images: list[Any], folder: Path, where: Where) -> list[Message]:
    """Images named inside the turns are moved to `images`."""
    listed = [parse_cell(turn) for turn in turns] if isinstance(turns, list | tuple) else [None]
    if not all(isinstance(turn, Mapping) for turn in listed):
        raise InputError(f"{where}: messages must be a list of turns with a role and content")
    messages = [_message(turn, where) for turn in listed]
    for message in messages:
        if isinstance(message["content"], list):
            message["content"] = [_part(each, images, folder, where) for each in message["content"]]
    return messages


def is_nonempty(message: Message) -> bool:
    content = message["content"]
    spoken = content.strip() if isinstance(content, str) else content
    return bool(spoken) or any(message.get(name) for name in ("tool_calls", *REASONING))


def _message(turn: Any, where: Where) -> Message:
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
    if hasattr(content, "tolist"):
        content = content.tolist()
    message |= {"role": _ROLES.get(role.strip().lower(), role), "content": content}
    if "tool_calls" in message:
        message["tool_calls"] = parse_cell(message["tool_calls"])
        if not message["tool_calls"]:
            del message["tool_calls"]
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
