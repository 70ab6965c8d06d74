"""An answer that is stored beside its prompt reaches the model as a turn, or the row is refused."""

import json

import numpy
import pyarrow
import pytest
from pyarrow import parquet

from orchestrator import InputError
from orchestrator.base.settings import Sampling
from orchestrator.data.rows import select_rows

SYSTEM = {"role": "system", "content": "Be brief."}
ASK = {"role": "user", "content": "Tide?"}
ANSWER = {"role": "assistant", "content": "It is in until six."}
SAID = ANSWER["content"]


@pytest.fixture(params=["jsonl", "json", "parquet"])
def read(request, tmp_path):
    """Select from a file with one row. Two of the formats read only some of the columns."""

    def call(row, **options):
        path = tmp_path / f"a.{request.param}"
        if request.param == "parquet":
            parquet.write_table(pyarrow.Table.from_pylist([row]), path)
        else:
            path.write_text(json.dumps([row] if request.param == "json" else row))
        return select_rows(path, Sampling(**options))

    return call


def turns(selection):
    return selection.rows[0].messages


@pytest.mark.parametrize("prompt", [{"instruction": "Tide?"}, {"messages": [ASK]}])
@pytest.mark.parametrize("name", ["output", "response", "Completion", "answer", "chosen"])
def test_an_answer_follows_its_prompt(read, prompt, name):
    for answer in (SAID, ANSWER, [ANSWER], [ASK, ANSWER], json.dumps([ANSWER])):
        assert turns(read(prompt | {name: answer, "id": 1})) == [ASK, ANSWER]


@pytest.mark.parametrize(
    ("prompt", "name"),
    [("instruction", "gpt4_response"), ("instruction", "antwort"), ("messages", "final_answer")],
)
def test_what_may_be_an_answer_is_refused_until_a_column_is_named(read, prompt, name):
    row = {prompt: "Tide?" if prompt == "instruction" else [ASK], name: SAID}
    with pytest.raises(InputError, match=rf"--column {prompt}\+{name}"):
        read(row)
    assert turns(read(row, column=f"{prompt}+{name}")) == [ASK, ANSWER]
    assert turns(read(row, column=prompt)) == [ASK]


def test_a_prompt_needs_no_answer(read):
    assert turns(read({"instruction": "Tide?", "category": "open qa", "response_id": 4})) == [ASK]
    assert turns(read({"messages": [ASK], "prompt": SAID})) == [ASK]


def test_a_conversation_keeps_its_own_answer(read):
    repeated = read({"messages": [ASK, ANSWER], "response": SAID})
    assert turns(repeated) == [ASK, ANSWER] and not repeated.notices
    reference = read({"messages": [ASK, ANSWER], "answer": "6"})
    assert turns(reference) == [ASK, ANSWER] and not reference.notices
    assert turns(read({"messages": [ASK, ANSWER], "chosen": [ASK, ANSWER]})) == [ASK, ANSWER]
    longer = [ASK, ANSWER | {"content": 'It is "in".\nGo.'}, ASK, ANSWER]
    assert turns(read({"messages": longer, "response": longer[1]["content"]})) == longer
    placeholder = {"messages": [ASK, ANSWER | {"content": ""}], "response": SAID}
    assert turns(read(placeholder)) == [ASK, ANSWER]


@pytest.mark.parametrize("reply", ["It is out.", [ANSWER | {"content": "It is out."}]])
def test_a_second_answer_is_refused_until_the_user_chooses(read, reply):
    row = {"conversation": [ASK, ANSWER], "completion": reply}
    with pytest.raises(InputError, match=r"'completion' holds another.*--column conversation,"):
        read(row)
    assert turns(read(row, column="conversation")) == [ASK, ANSWER]


@pytest.mark.parametrize("history", ["long ago", '[["Hi", "Aye"', ["Hi", "Aye", "Bye"]])
def test_a_history_that_is_not_turns_is_refused_until_the_user_chooses(read, history):
    row = {"instruction": "Tide?", "output": SAID, "history": history}
    with pytest.raises(InputError, match=r"history must be a list .* --column instruction"):
        read(row)
    assert turns(read(row, column="instruction")) == [ASK, ANSWER]


@pytest.mark.parametrize("spell", [list, tuple, json.dumps, repr, numpy.array])
def test_joined_columns_that_hold_turns_stay_turns(spell):
    def joined(first, second):
        return turns(select_rows([{"q": first, "a": second}], Sampling(column="q+a")))

    assert joined(spell([SYSTEM, ASK]), SAID) == [SYSTEM, ASK, ANSWER]
    assert joined("Tide?", spell([ANSWER])) == [ASK, ANSWER]
    assert joined(spell([ASK]), spell([ANSWER])) == [ASK, ANSWER]
    assert joined("Tide?", spell([SYSTEM, ASK, ANSWER])) == [SYSTEM, ASK, ANSWER]
    assert joined(spell([{"from": "human", "value": "Tide?"}]), SAID) == [ASK, ANSWER]


def test_an_answer_that_is_data_is_shown_as_json():
    for value, shown in [(("a", "b"), '["a", "b"]'), ('{"from": "Oslo", "value": 3}',) * 2]:
        selection = select_rows([{"instruction": "Tide?", "output": value}], Sampling())
        assert turns(selection) == [ASK, {"role": "assistant", "content": shown}]
