"""The forms in which chat templates take the same conversation."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from orchestrator.data.cells import as_text
from orchestrator.data.chat.turns import REASONING, Message, calls_of

_ROLES = {"model": "assistant", "function": "tool", "ipython": "tool"}
_INSTRUCTING = ("system", "developer")
_TEXT_PARTS = ("text", "input_text", "output_text")


@dataclass(frozen=True)
class Chat:
    turns: list[Message]
    tools: Any = None


Rewrite = Callable[[Chat], Chat]
Form = tuple[Rewrite, ...]


def normalize_chat(chat: Chat, knows_developer: bool) -> Chat:
    """Normalize roles, parts, calls and reasoning to what a server would give the template."""
    roles = _ROLES if knows_developer else _ROLES | {"developer": "system"}
    turns = []
    for stored in chat.turns:
        turn = {k: v for k, v in stored.items() if k not in ("function_call", *REASONING)}
        turn["role"] = roles.get(turn["role"].strip().lower(), turn["role"])
        if has_parts(turn):
            turn["content"] = [_standard_part(part) for part in turn["content"]] or ""
        if calls := calls_of(stored):
            turn["tool_calls"] = calls
        if reasoning := next(filter(None, map(stored.get, REASONING)), None):
            turn[REASONING[0]] = reasoning
        turns.append(turn)
    return replace(chat, turns=turns)


def forms_of(chat: Chat) -> list[Form]:
    """List every combination of the rewrites that change this conversation, shortest first."""
    groups = [[None, *(each for each in group if each(chat) != chat)] for group in _ALTERNATIVES]
    return sorted((tuple(filter(None, each)) for each in itertools.product(*groups)), key=len)


def apply_form(chat: Chat, form: Form) -> Chat:
    for rewrite in form:
        chat = rewrite(chat)
    return chat


def has_parts(turn: Message) -> bool:
    """Whether a turn's content is a list of parts, and not data such as a tool's result."""
    if not isinstance(content := turn["content"], list):
        return False
    if turn["role"] == "tool":
        return any(
            isinstance(part, Mapping) and part.get("type") in _TEXT_PARTS for part in content
        )
    return all(isinstance(part, str | Mapping) for part in content)


def _standard_part(part: Any) -> Any:
    if not isinstance(part, Mapping):
        return {"type": "text", "text": as_text(part)}
    if "text" in part and part.get("type", "text") in _TEXT_PARTS:
        return {**part, "type": "text", "text": as_text(part["text"])}
    return part


def _parts_of(turn: Message) -> list[Any]:
    if has_parts(turn):
        return turn["content"]
    return [{"type": "text", "text": text}] if (text := as_text(turn["content"])) else []


def _each_turn(change: Callable[[Message], Message]) -> Rewrite:
    return lambda chat: replace(chat, turns=list(map(change, chat.turns)))


def _each_call(change: Callable[[Message], Message]) -> Rewrite:
    def with_calls(turn: Message) -> Message:
        calls = list(map(change, turn.get("tool_calls", ())))
        return turn | {"tool_calls": calls} if calls else turn

    return _each_turn(with_calls)


def _with_content(as_parts: tuple[str, ...], turn: Message) -> Message:
    """Use parts for these roles and for images, and otherwise one string, as vLLM joins it."""
    parts = _parts_of(turn)
    if turn["role"] in as_parts or any(part.get("type") == "image" for part in parts):
        return turn | {"content": parts or [{"type": "text", "text": ""}]}
    texts = (part["text"] for part in parts if part.get("type") == "text" and "text" in part)
    return turn | {"content": "\n".join(texts)}


def _null_beside_calls(turn: Message) -> Message:
    """DeepSeek's templates look for calls only in a turn whose content is null."""
    return turn | {"content": None} if "tool_calls" in turn and not turn["content"] else turn


def _without_reasoning(turn: Message) -> Message:
    return {name: value for name, value in turn.items() if name not in REASONING}


def _arguments_as_json(call: Message) -> Message:
    function = call["function"]
    return call | {"function": function | {"arguments": as_text(function["arguments"])}}


def _flat(call: Message) -> Message:
    return {k: v for k, v in call.items() if k not in ("type", "function")} | call["function"]


def _wrapped_tools(chat: Chat) -> Chat:
    """Wrap tools as OpenAI's API does, and fill in the fields that it treats as optional."""
    blank = {"description": "", "parameters": {"type": "object", "properties": {}}}
    tools = []
    for tool in chat.tools or ():
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping):
            return chat
        absent = {name: value for name, value in blank.items() if name not in function}
        tools.append({"type": "function", "function": {**function, **absent}})
    return replace(chat, tools=tools or chat.tools)


def _link_calls(chat: Chat) -> Chat:
    """Link each result to its call by a nine-character id, as Mistral's templates require."""
    numbers = itertools.count()
    waiting: list[tuple[Any, Message]] = []  # the stored id of each call, and what a result needs
    turns = []
    for turn in chat.turns:
        if "tool_calls" in turn:
            calls = [call | {"id": f"call{next(numbers):05d}"} for call in turn["tool_calls"]]
            waiting = [
                (old.get("id"), {"tool_call_id": new["id"], "name": new["function"].get("name")})
                for old, new in zip(turn["tool_calls"], calls, strict=True)
            ]
            turn = turn | {"tool_calls": calls}
        elif turn["role"] == "tool" and waiting:
            ids = [stored for stored, _ in waiting]
            named = turn.get("tool_call_id")
            turn = turn | waiting.pop(ids.index(named) if named in ids else 0)[1]
        turns.append(turn)
    return replace(chat, turns=turns)


def _joined(first: Message, second: Message) -> Message:
    if isinstance(first["content"], str) and isinstance(second["content"], str):
        return first | {"content": f"{first['content']}\n\n{second['content']}"}
    return first | {"content": _parts_of(first) + _parts_of(second)}


def _developer_as_system(turn: Message) -> Message:
    return turn | {"role": "system"} if turn["role"] == "developer" else turn


def _one_system_turn(chat: Chat) -> Chat:
    first: list[Message] = []
    for turn in (turn for turn in chat.turns if turn["role"] in _INSTRUCTING):
        first = [_joined(first[0], turn) if first else turn | {"role": "system"}]
    return replace(chat, turns=first + [t for t in chat.turns if t["role"] not in _INSTRUCTING])


def _as_user(roles: tuple[str, ...], chat: Chat) -> Chat:
    """Merge these roles' turns into the user's, as many templates require roles to alternate."""
    turns: list[Message] = []
    was_moved = False
    for turn in chat.turns:
        if is_moved := turn["role"] in roles:
            content = _parts_of(turn) if has_parts(turn) else as_text(turn["content"])
            turn = {"role": "user", "content": content}
        if turns and turns[-1]["role"] == turn["role"] == "user" and (is_moved or was_moved):
            turn = _joined(turns.pop(), turn)
        turns.append(turn)
        was_moved = is_moved
    return replace(chat, turns=turns)


_system_as_user = partial(_as_user, _INSTRUCTING)
_results_as_user = partial(_as_user, ("tool",))
# These move text to another turn, so the user is told.
MOVES: dict[Rewrite, str] = {
    _one_system_turn: "system and developer turns are joined into one at the start",
    _system_as_user: "system and developer turns become part of the user's",
    _results_as_user: "tools' results become the user's turns",
}
_SPEAKERS = ("user", "assistant")
# A form takes at most one of each group, in this order.
_ALTERNATIVES: list[list[Rewrite]] = [
    [_each_turn(_developer_as_system), _one_system_turn, _system_as_user],
    [_link_calls, _results_as_user],
    [
        _each_turn(partial(_with_content, roles))
        for roles in ((), (*_SPEAKERS, *_INSTRUCTING, "tool"), _SPEAKERS, ("user",))
    ],
    [_each_turn(_null_beside_calls)],
    [_each_call(_arguments_as_json)],
    [_each_call(_flat)],
    [_wrapped_tools],
    [_each_turn(_without_reasoning)],
]
