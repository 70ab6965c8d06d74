"""Whether real chat templates get all of a conversation, or the user a notice that names the loss.

    python -m scripts.check_templates HuggingFaceTB/SmolLM2-135M-Instruct FOLDER_OF_JINJA_FILES

It judges only the decoded tokens and the notices, by sentences that it knows. Templates are not
kept in this project: trl's wheel has many in `trl/chat_templates`.
"""

import argparse
import json
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from orchestrator.base.settings import Sampling
from orchestrator.data.encoder import Encoder
from orchestrator.data.rows import select_rows
from orchestrator.data.samples import make_samples
from workers.errors import InputError

# Each sentence, the words of a notice that excuses its absence, and whether it is an answer's.
SAID = {
    "system": ("Answer as a harbour pilot would.", "system", False),
    "developer": ("Give all heights in metres.", "developer|system", False),
    "question": ("Is the tide in at the north quay?", "user", False),
    "answer": ("It turned an hour before noon.", "assistant", True),
    "follow-up": ("May a deep ketch come alongside?", "user", False),
    "reply": ("Only until the evening ebb.", "assistant", True),
    "tool": ("Looks up the height of the water.", "for tools$", False),
    "argument": ("Saltmarsh Reach", "tool calls", True),
    "result": ("Four metres and rising.", "results", False),
    "reasoning": ("The gauge will settle this.", "reasoning", True),
}
_CONTAINERS = re.compile(r"""\{'\w+': |["']type["']: ?["']text["']|\\"port\\"|\bNone\b""")
_LENGTH = 1 << 15


def conversations() -> dict[str, dict[str, Any]]:
    def turn(role: str, name: str, parts: bool = False) -> dict[str, Any]:
        text = SAID[name][0]
        return {"role": role, "content": [{"type": "text", "text": text}] if parts else text}

    def talk(parts: bool = False) -> list[dict[str, Any]]:
        names = ("question", "answer", "follow-up", "reply")
        roles = ("user", "assistant") * 2
        return [turn(role, name, parts) for role, name in zip(roles, names, strict=True)]

    def with_tools(arguments: Any, parts: bool) -> dict[str, Any]:
        port = {"port": {"type": "string", "description": "Its name."}}
        schema = {"type": "object", "properties": port, "required": ["port"]}
        tool = {"name": "tide", "description": SAID["tool"][0], "parameters": schema}
        function = {"name": "tide", "arguments": arguments}
        call = {"id": "call_Zx81kQ0pLm3n", "type": "function", "function": function}
        turns = [
            turn("user", "question", parts),
            {"role": "assistant", "content": None, "tool_calls": [call]},
            turn("tool", "result", parts) | {"tool_call_id": call["id"]},
            turn("assistant", "answer", parts),
        ]
        return {"messages": turns, "tools": [{"type": "function", "function": tool}]}

    asked = {"port": SAID["argument"][0]}
    system = turn("system", "system")
    developer = turn("developer", "developer")
    thought = turn("assistant", "answer") | {"reasoning": SAID["reasoning"][0]}
    return {
        "strings": {"messages": talk()},
        "parts": {"messages": [turn("system", "system", True), *talk(True)]},
        "system": {"messages": [system, *talk()]},
        "developer": {"messages": [developer, *talk()]},
        "system and developer": {"messages": [system, developer, *talk()]},
        "late system": {"messages": [*talk()[:2], system, *talk()[2:]]},
        "tools": with_tools(asked, False),
        "tools as logged": with_tools(json.dumps(asked), True),
        "reasoning": {"messages": [turn("user", "question"), thought]},
    }


def judge(folder: Path, row: dict[str, Any]) -> tuple[str, str]:
    """`whole`, `told`, `refused` or `WRONG`, and why."""
    try:
        selection = select_rows([row], Sampling(samples=1, seq_len=_LENGTH, assistant_only=True))
        encoder = Encoder(folder, transformers.PreTrainedConfig(), False)
        samples = make_samples(selection, encoder, _LENGTH)
    except InputError as error:
        return "refused", str(error)
    assert samples.masks is not None
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = samples.inputs[0]["input_ids"]
    text = str(tokenizer.decode(ids[0]))
    counted = tokenizer.decode(ids[samples.masks[0]])
    for name, (sentence, excuse, is_answer) in SAID.items():
        if sentence not in json.dumps(row):
            continue
        told = any("left out" in each and re.search(excuse, each) for each in samples.notices)
        if sentence not in text and not told:
            return "WRONG", f"the {name} is dropped with no notice"
        # A template that marks its answers itself may leave their reasoning out.
        is_open = name == "reasoning" and "endgeneration" in str(tokenizer.chat_template)
        if sentence in text and (sentence in counted) != is_answer and not is_open:
            return "WRONG", f"the {name} {'does not count' if is_answer else 'counts'}"
    if (found := _CONTAINERS.search(text)) and "Python" not in str(samples.notices):
        return (
            "WRONG",
            f"the model is shown {text[max(found.start() - 20, 0) : found.end() + 20]!r}",
        )
    return ("told", "; ".join(samples.notices)) if samples.notices else ("whole", "")


def tokenizers_of(names: list[str]) -> Iterator[tuple[str, Any]]:
    """A model's own, or one of bytes for each template in a folder."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    by_bytes = Tokenizer(models.BPE({each: at for at, each in enumerate(alphabet)}, []))
    by_bytes.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    by_bytes.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=by_bytes, bos_token="<s>", eos_token="</s>"
    )
    for name in names:
        if not (files := sorted(Path(name).glob("*.jinja"))):
            yield name, transformers.AutoTokenizer.from_pretrained(name)
        for file in files:
            tokenizer.chat_template = file.read_text()
            yield file.stem, tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", metavar="MODEL_OR_FOLDER")
    parser.add_argument("--verbose", action="store_true", help="Print the notices too.")
    options = parser.parse_args()
    rows = conversations()
    counts: dict[str, Counter[str]] = {kind: Counter() for kind in rows}
    for name, tokenizer in tokenizers_of(options.names):
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            for kind, row in rows.items():
                verdict, cause = judge(Path(folder), row)
                counts[kind][verdict] += 1
                if cause and (options.verbose or verdict != "told"):
                    print(f"{verdict}: {name}, {kind}: {cause}")
    for kind, count in counts.items():
        each = (f"{count[name]:4} {name}" for name in ("whole", "told", "refused", "WRONG"))
        print(f"{kind:<22}{', '.join(each)}")
    sys.exit(any(count["WRONG"] for count in counts.values()))


if __name__ == "__main__":
    main()
