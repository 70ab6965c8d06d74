"""What the model is shown of a conversation, on templates with the habits of real ones."""

import json
import shutil
import string
from datetime import date
from types import SimpleNamespace

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, processors

from orchestrator import InputError, plan_job
from orchestrator.base.settings import Sampling
from orchestrator.data.encoder import Encoder
from orchestrator.data.rows import select_rows
from orchestrator.data.samples import make_samples
from scripts.check_templates import conversations, judge


def each_turn(body, which=""):
    return f"{{% for m in messages {which} %}}[{{{{ m.role }}}}]{body}|{{% endfor %}}"


def refusing(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('no: ' ~ m.content) }}}}{{% endif %}}"


def each_call(body):
    return each_turn(f"{{{{ m.content }}}}{{% for c in m.tool_calls or [] %}}{body}{{% endfor %}}")


def tokenizer(template):
    letters = Tokenizer(models.BPE({c: at for at, c in enumerate(["<s>", *string.printable])}, []))
    letters.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    letters.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters, bos_token="<s>", eos_token="\n", chat_template=template
    )


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(*turns, **more):
    return {"messages": list(turns), **more}


def parts(*texts, kind="text"):
    return [{"type": kind, "text": text} for text in texts]


PLAIN = each_turn("{{ m.content }}")
ASK = turn("user", "Tide?")
ANSWER = turn("assistant", "In.")


@pytest.fixture
def shown(tmp_path):
    """Each row's text with «» around what counts, the notices, and the samples."""

    def call(rows, template=PLAIN, length=400, **options):
        (reader := tokenizer(template)).save_pretrained(tmp_path)
        sampling = Sampling(**{"shuffle": False, "seq_len": length, "samples": len(rows)} | options)
        encoder = Encoder(tmp_path, transformers.LlamaConfig(), False)
        samples = make_samples(select_rows(rows, sampling), encoder, length)
        texts = []
        for row in samples.with_masks():
            tokens = reader.convert_ids_to_tokens(row["input_ids"][0])
            counted = row["counted_tokens"][0] if samples.masks else [False] * len(tokens)
            marked = (f"«{t}»" if counts else t for t, counts in zip(tokens, counted, strict=True))
            texts.append("".join(marked).replace("»«", ""))
        return texts, "\n".join(samples.notices), samples

    return call


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content }}",
        "{{ m.content if m.content is string else '' }}",
        "{{ m.content + '' }}",
        "{{ m.content | trim }}",
        "{{ m.content if m.content is string else m.content | tojson }}",
        "{% for part in m.content %}{{ part.text }}{% endfor %}",
        "{{ m.content[0].text if m.role == 'user' else m.content + '' }}",
    ],
)
def test_content_comes_in_the_form_that_the_template_takes(shown, body):
    # The text is one that the template's own words hold too.
    forms = ["user", parts("user"), parts("user", kind="input_text"), ["user"]]
    rows = [chat(turn("user", each), turn("assistant", each)) for each in forms]
    texts, notices, _ = shown(rows, each_turn(body))
    assert texts == ["[user]user|[assistant]user|"] * 4
    assert "template" not in notices


def test_data_as_content_is_json(shown):
    rows = [
        chat(ASK, turn("tool", {"open": True})),
        chat(ASK, turn("tool", [{"type": "quay"}])),
        {"instruction": "Tide?", "output": {"at": None}},
    ]
    ends = ['[tool]{"open": true}|', '[tool][{"type": "quay"}]|', '[assistant]{"at": null}|']
    assert shown(rows)[:2] == ([f"[user]Tide?|{end}" for end in ends], "")


KNOWN = each_turn("{{ m.content }}", "if m.role in ('system', 'user', 'assistant')")
FIRST_ONLY = each_turn(refusing("m.role == 'system' and not loop.first") + "{{ m.content }}")
ALTERNATING = each_turn(
    refusing("m.role != ['user', 'assistant'][loop.index0 % 2]") + "{{ m.content }}"
)
BRIEF = turn("developer", "Brief.")


@pytest.mark.parametrize(
    ("template", "turns", "text", "notice"),
    [
        (KNOWN, [BRIEF, ASK], "[system]Brief.|[user]Tide?|", None),
        ("{# developer #}" + PLAIN, [BRIEF, ASK], "[developer]Brief.|[user]Tide?|", None),
        ("{# developer #}" + KNOWN, [BRIEF, ASK], "[system]Brief.|[user]Tide?|", None),
        (FIRST_ONLY, [BRIEF, ASK, BRIEF], "[system]Brief.\n\nBrief.|[user]Tide?|", "joined into"),
        (ALTERNATING, [BRIEF, ASK], "[user]Brief.\n\nTide?|", "part of the user's"),
        (KNOWN, [ANSWER, turn("function", "4 m")], "[assistant]In.|[user]4 m|", "results become"),
        (KNOWN, [ASK, turn("Pilot", "Aye")], "[user]Tide?|", "no place for turns of other roles"),
        (PLAIN, [ANSWER | {"thinking": "Hm"}], "[assistant]In.|", "no place for reasoning"),
        (
            each_turn("{{ m.content.split('</think>')[-1] }}"),
            [turn("assistant", "<think>Hm</think>In.")],
            "[assistant]In.|",
            "no place for reasoning",
        ),
        (
            each_turn("{{ m.content[:20] }}"),
            [turn("user", "a" * 30)],
            f"[user]{'a' * 20}|",
            "no place for user turns",
        ),
        (
            PLAIN,
            [turn("user", [*parts("a", "b"), {"type": "file", "file": {"id": "f"}}])],
            "[user]a\nb|",
            "no place for parts other than text",
        ),
    ],
)
def test_a_turn_is_in_the_row_or_the_user_is_told(shown, template, turns, text, notice):
    rows = [chat(turn("user", "Hi")), chat(*turns)]
    texts, notices, _ = shown(rows, template)
    assert texts[1] == text
    assert notices.count("in 1 of 2 rows") == len(notices.splitlines()) == bool(notice)
    assert (notice or "") in notices
    assert "Pilot" not in notices


ASKED = {"port": "Quay"}
CALL = {"name": "tide", "arguments": ASKED}
LOGGED = {"name": "tide", "arguments": json.dumps(ASKED, separators=(",", ":"))}


@pytest.mark.parametrize(
    "template",
    [
        each_call("{{ c.function.name }}{{ c.function.arguments | tojson }}"),
        each_call("{{ c.function.name }}{{ c.function.arguments }}"),
        each_call("{{ c.function.name + c.function.arguments }}"),
        each_call("{{ c.name }}{{ c.arguments | tojson }}"),
        each_call(
            refusing("c.id | length != 9") + "{{ c.function.name }}{{ c.function.arguments }}"
        ),
        each_turn(
            "{% if m.content is none %}{{ m.tool_calls[0].function.name }}"
            "{{ m.tool_calls[0].function.arguments | tojson }}{% else %}{{ m.content }}{% endif %}"
        ),
    ],
)
def test_a_call_is_written_once_as_json_however_it_was_stored(shown, template):
    answers = [
        turn("assistant", None, tool_calls=[{"id": "c1", "type": "function", "function": CALL}]),
        turn("assistant", None, tool_calls=[{"id": "c1", "type": "function", "function": LOGGED}]),
        turn("assistant", "", tool_calls=json.dumps([CALL])),
        {"role": "assistant", "function_call": LOGGED},
        {"from": "function_call", "value": json.dumps(CALL)},
    ]
    rows = [chat(ASK, each) for each in answers] + [{"instruction": "Tide?", "function_call": CALL}]
    texts, notices, _ = shown(rows, template)
    assert set(texts) == {'[user]Tide?|[assistant]tide{"port": "Quay"}|'}
    assert "template" not in notices


def test_tools_come_as_the_template_lists_them(shown):
    tool = {"name": "tide", "description": "Height."}
    rows = [chat(ASK, tools=[tool]), chat(ASK, functions=[tool])]
    listed = "{% for t in tools %}{{ t.function.name }}: {{ t.function.description }}{% endfor %}"
    assert shown(rows, listed + PLAIN)[0] == ["tide: Height.[user]Tide?|"] * 2
    assert (
        "in 2 of 2 rows, text is left out, as the chat template has no place for tools"
        in shown(rows)[1]
    )
    assert "itself writes tools as Python does" in shown(rows, "{{ tools }}" + PLAIN)[1]


def test_alpacas_history_comes_first(shown):
    histories = [[["Hi", "Aye"]], '[["Hi", "Aye"]]', [turn("user", "Hi"), turn("gpt", "Aye")]]
    rows = [{"instruction": "Tide?", "system": "S", "history": each} for each in histories]
    assert set(shown(rows)[0]) == {"[system]S|[user]Hi|[assistant]Aye|[user]Tide?|"}


def test_rendered_text_keeps_one_start_token(shown):
    assert shown(["<s>a<s>", "a<s>"])[0] == ["<s>a<s>"] * 2


def test_the_processors_template_serves_text_chats(shown, tmp_path):
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": PLAIN}))
    assert shown([chat(ASK)], None)[0] == ["[user]Tide?|"]


def test_rejected_rows_are_skipped_unless_most_are(shown):
    good = [chat(turn("user", str(n))) for n in range(20)]
    bad = chat(ASK, turn("user", "Secret"))
    texts, notices, samples = shown([bad, *good], ALTERNATING)
    assert (len(texts), samples.skipped) == (20, 1)
    assert "in 1 of 21 rows, the chat template rejects" in notices and "Secret" not in notices
    assert samples.rejection == "row 1 of the data: the chat template rejects it: no: Secret"
    with pytest.raises(InputError, match=r"row 2 of the data: .*no: Secret \(2 of 3 rows"):
        shown([good[0], bad, bad], ALTERNATING)


def test_too_few_rows_and_identical_ones_are_told(shown):
    rows = [f"row {n}" for n in range(60)]
    assert shown(rows)[1] == ""
    assert "only 60 rows of the 512" in shown(rows, samples=512)[1]
    assert "59 of 60 rows are identical" in shown(rows, length=4)[1]


@pytest.mark.parametrize(("turns", "size"), [(2, 2_500_000), (20_000, 100)])
def test_a_long_chat_is_trimmed_and_gives_the_same_tokens(shown, turns, size):
    talk = [turn(("user", "assistant")[n % 2], f"{n} " + "x" * size) for n in range(turns)]
    row = chat(*talk, ASK, ANSWER)
    (held,) = select_rows([row], Sampling(seq_len=400)).rows
    assert held.size < 300_000
    template = "{{ messages[-1].role }}" + ALTERNATING
    whole = tokenizer(template).apply_chat_template(row["messages"], tokenize=False)
    assert shown([row], template)[0] == [whole[:400]]


TALK = [turn("system", "In."), ASK, ANSWER, turn("user", "In."), turn("assistant", " a ")]
THINKING = (
    "{% for m in messages %}<{{ m.role }}>{% if loop.last and m.reasoning_content %}<think>"
    "{{ m.reasoning_content }}</think>{% endif %}{{ m.content | trim }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}{% endfor %}"
    "{{ '<return>' if loop.last else '<end>' }}{% endfor %}"
)


@pytest.mark.parametrize(
    ("template", "turns", "text"),
    [
        (PLAIN, TALK, "[system]In.|[user]Tide?|[assistant]«In.|»[user]In.|[assistant]« a |»"),
        (
            each_turn(
                "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
                "{% else %}{{ m.content }}{% endif %}"
            ),
            TALK,
            "[system]In.|[user]Tide?|[assistant]«In.»|[user]In.|[assistant]« a »|",
        ),
        (
            THINKING,
            [ASK, ANSWER | {"reasoning": "Old"}, ASK, ANSWER | {"reasoning": "New"}],
            "<user>Tide?<end><assistant>«In.<end>»<user>Tide?<end>"
            "<assistant>«<think>New</think>In.<return>»",
        ),
        (
            THINKING,
            [ASK, turn("assistant", None, tool_calls=[CALL]), turn("tool", "4 m")],
            f"<user>Tide?<end><assistant>«<call>{json.dumps(CALL)}<end>»<tool>4 m<return>",
        ),
    ],
)
@pytest.mark.parametrize("has_offsets", [True, False])
def test_only_the_answers_count(shown, monkeypatch, template, turns, text, has_offsets):
    monkeypatch.setattr(transformers.PreTrainedTokenizerFast, "is_fast", has_offsets)
    assert shown([chat(*turns)], template, assistant_only=True)[0] == [text]


def test_rows_with_nothing_that_counts_are_skipped_and_packing_keeps_the_masks(shown):
    rows = [chat(ASK), chat(turn("user", "x" * 50), ANSWER), chat(ASK, ANSWER), "Prose"]
    texts, notices, samples = shown(rows, length=40, assistant_only=True)
    assert texts == ["[user]Tide?|[assistant]«In.|»", "«<s>Prose»"]
    assert (samples.skipped, samples.counts()["counted_tokens"]) == (2, 10)
    assert "in 2 of 4 rows, no token counts" in notices and "in 1 of 4 rows, there are" in notices
    texts = shown(rows + rows[2:3], length=40, assistant_only=True, pack=True)[0]
    assert texts == ["[user]Tide?|[assistant]«In.|<s>Prose\n»[user]"]
    with pytest.raises(InputError, match="no row is usable: in 2 of 2 rows, no token counts"):
        shown(rows[:2], length=40, assistant_only=True)
    with pytest.raises(InputError, match="--assistant-only needs conversations"):
        shown(["Prose"], assistant_only=True)


IDS = {"input_ids": [0, 11, 12, 13], "attention_mask": [0, 1, 1, 1]}


@pytest.mark.parametrize(
    "row",
    [
        IDS | {"loss_mask": [0, 0, 1, 1]},
        IDS | {"Loss Mask": "[0. 0. 1. 1.]"},
        IDS | {"assistant_masks": [[False, False, True, True]]},
        IDS | {"labels": "[-100, -100, 12, 13]"},
    ],
)
def test_a_rows_mask_counts_on_request_and_else_is_told(shown, row):
    texts, notices, masked = shown([row], assistant_only=True)
    assert (texts, notices) == (["a«bc»"], "")
    texts, notices, plain = shown([row])
    assert texts == ["abc"] and "in 1 of 1 rows, a loss_mask" in notices
    other = shown([IDS | {"loss_mask": [0, 1, 1, 0]}], assistant_only=True)[2]
    assert len({masked.digest(), plain.digest(), other.digest()}) == 3
    assert plain.digest() == shown([IDS])[2].digest()


def test_a_mask_must_fit_and_classes_are_no_mask(shown):
    assert shown([{"text": "ab", "loss_mask": [0, 0, 1]}], assistant_only=True)[0] == ["<s>a«b»"]
    unfit = [{"loss_mask": [1, 0]}, {"loss_mask": "x"}, {"labels": [1, None, 2, 3]}]
    for row in (*(IDS | each for each in unfit), chat(ASK, labels=[-100])):
        assert "see --assistant-only" in shown([row])[1]
        with pytest.raises(InputError, match="row 1 of the data: its mask or labels must be"):
            shown([row], assistant_only=True)
    assert (
        shown([IDS | {"labels": 1}, {"text": "a", "labels": [0, 1]}, chat(ASK, labels="x")])[1]
        == ""
    )


def test_the_check_of_templates_can_fail(tmp_path, monkeypatch):
    tokenizer(each_turn("{{ m.content }}", "if m.role != 'system'")).save_pretrained(tmp_path)
    row = conversations()["system"]
    assert judge(tmp_path, row)[0] == "told"
    monkeypatch.setattr("orchestrator.data.chat.forms.MarkedChat.missing_from", lambda *_: [])
    assert judge(tmp_path, row) == ("WRONG", "the system is dropped with no notice")


@pytest.fixture
def model(tiny, tmp_path):
    folder = shutil.copytree(tiny(layers=2), tmp_path / "model")
    tokenizer(ALTERNATING).save_pretrained(folder)
    return folder


def test_a_row_is_shown_on_standard_error_and_kept_nowhere(model, run, capfd):
    rows = [chat(turn("user", f"Hushed {n}"), ANSWER) for n in range(4)]
    rows.append(chat(ASK, turn("user", "Hushed")))
    options = {"assistant_only": True, "no_shuffle": True, "quiet": False}
    line = "first row (30 tokens, of which the 4 in «» count): [user]Hushed 0|[assistant]«In.|»"
    plan = plan_job(model, rows, group_size=32, **options)
    printed = capfd.readouterr()
    assert line in printed.err and "Hushed" not in printed.out + json.dumps(plan)
    out, report = run(model, data=rows, **options)
    assert line in capfd.readouterr().err
    assert report["data"] == {
        "rows": 4,
        "tokens": 120,
        "cut": 0,
        "skipped": 1,
        "counted_tokens": 16,
    }
    assert not [file for file in out.rglob("*.*") if b"Hushed" in file.read_bytes()]


def test_a_run_from_before_the_fix_starts_again_only_if_its_tokens_changed(model, run, tmp_path):
    def begun_before_the_fix(name, rows):
        run(model, tmp_path / name, rows, max_blocks=1, samples=1)
        journal = tmp_path / f"{name}.partial/.shardline/journal.jsonl"
        journal.write_text(journal.read_text().replace('"rows-as-served"', ""))
        return tmp_path / name

    as_parts = [chat(turn("user", parts("Tide?")), ANSWER)]
    assert run(model, begun_before_the_fix("same", as_parts), as_parts)[1]["resumed_blocks"] == 1
    out = begun_before_the_fix("changed", [{"instruction": "Tide?"}])
    with pytest.raises(InputError, match="different data"):
        run(model, out, [{"instruction": "Wind?"}], samples=1)
    _, report = run(model, out, [{"instruction": "Tide?", "history": [["Hi", "Aye"]]}])
    assert report["resumed_blocks"] == 0 and "rows-as-served" in str(report["notices"])


def test_a_template_that_writes_the_date_resumes_on_a_later_day(run, tiny, tmp_path, monkeypatch):
    source = shutil.copytree(tiny(layers=2), tmp_path / "model")
    tokenizer("{{ strftime_now('%B') }}" + PLAIN).save_pretrained(source)

    def on(month, out, **options):
        clock = SimpleNamespace(today=lambda: date(2030, month, 1))
        monkeypatch.setattr("orchestrator.data.encoder.date", clock)
        return run(source, tmp_path / out, [chat(ASK, ANSWER)], **options)[1]

    begun = on(5, "out", max_blocks=1)
    finished = on(6, "out")
    assert (finished["resumed_blocks"], finished["data"]) == (1, begun["data"])
    assert on(7, "out")["shards"] == finished["shards"]
    assert on(6, "new")["data"]["tokens"] == begun["data"]["tokens"] + len("June") - len("May")
