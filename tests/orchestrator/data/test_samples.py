import base64
import io
import json
import shutil

import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from orchestrator import InputError
from orchestrator.base.settings import Sampling
from orchestrator.data.encoder import Encoder
from orchestrator.data.images import open_image
from orchestrator.data.rows import Mix, select_rows
from orchestrator.data.samples import make_samples
from scripts.readback import check_export, decode, load
from workers.compress.grids import IntGrid
from workers.compress.problem import SolverSettings
from workers.compress.solver import solve

WORDS = {"?": 0, "<s>": 1, "user": 2, "assistant": 3, "a": 4, "b": 5, "c": 6, "<image>": 255}
WORDS |= {f"w{n}": n for n in range(7, 255)}
TEMPLATE = "<s> {% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"


def tokenizer(**settings):
    words = Tokenizer(models.WordLevel(WORDS, "?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", **settings)


@pytest.fixture
def encoder(tmp_path):
    def make(template=TEMPLATE):
        tokenizer(chat_template=template, eos_token="w9").save_pretrained(tmp_path / "model")
        config = transformers.LlamaConfig(vocab_size=256, eos_token_id=9)
        return Encoder(tmp_path / "model", config, False)

    return make


@pytest.fixture
def encode(encoder):
    def call(data, template=TEMPLATE, length=16, **options):
        sampling = Sampling(shuffle=False, seq_len=length, **options)
        return make_samples(select_rows(data, sampling), encoder(template), length)

    return call


def ids_of(samples):
    return [inputs["input_ids"][0].tolist() for inputs in samples.inputs]


def test_every_form_of_row_is_read_with_one_start_token(encode):
    rows = [
        {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]},
        {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
        {"instruction": "a", "input": "", "output": "b"},
        {"Text": "user a assistant b"},
        {"input_ids": [1, 2, 4, 3, 5, 0], "attention_mask": [1, 1, 1, 1, 1, 0]},
    ]
    assert ids_of(encode(rows)) == [[1, 2, 4, 3, 5]] * 5


def test_long_and_empty_rows_are_counted(encode):
    samples = encode([{"text": "a " * 50_000}, {"text": " "}, None, {"text": None}, "b"])
    assert samples.counts() == {"rows": 2, "tokens": 18, "cut": 1, "skipped": 3}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_files_as_people_save_them(encode, tmp_path, encoding):
    (tmp_path / "rows").write_bytes('{"text": "a é"}\r\n\r\n{"text": "b"}'.encode(encoding))
    assert ids_of(encode(tmp_path / "rows")) == [[1, 4, 0], [1, 5]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"title": "a", "body": "b"}', "line 2: found the columns title, body"),
        (b'{"text": "a"', "line 2: not valid JSON"),
        (b'{"text": "\xe9"}', "line 2: not UTF-8"),
        (b'{"input_ids": [999]}', "line 2: token ids must be from 0 to 255"),
        (b'{"text": "a", "image": "gone.png"}', "line 2: the image gone.png is not a local file"),
    ],
)
def test_a_broken_row_is_named(encode, tmp_path, line, message):
    (tmp_path / "rows").write_bytes(b'{"text": "a"}\n' + line)
    with pytest.raises(InputError, match=message):
        encode(tmp_path / "rows")


def test_the_cut_of_a_long_row_is_the_start_of_all_its_tokens(encode):
    text = " " * 5000 + "a b c w100 " * 50_000
    assert ids_of(encode([text])) == [tokenizer()(text[:9000])["input_ids"][:16]]


def test_a_system_prompt_and_a_context_have_their_own_columns(encode):
    rows = [
        {"system": "c", "instruction": "a", "context": "a", "response": "b"},
        {"conversations": [{"From": "System", "Value": "c"}, {"from": "Human", "value": "a"}]},
        {"messages": [{"role": "user", "content": " "}]},
    ]
    samples = encode(rows)
    assert ids_of(samples) == [[1, 0, 6, 2, 4, 4, 3, 5], [1, 0, 6, 2, 4]]
    assert samples.skipped == 1


def test_tools_calls_and_reasoning_reach_the_template(encode):
    template = (
        "{{ tools[0].function.name }} {% for m in messages %}{{ m.reasoning_content }} "
        "{{ m.content + ' ' }}{% if 'tool_calls' in m %}{{ m.tool_calls[0].function.name }} "
        "{% for k, v in m.tool_calls[0].function.arguments.items() %}{{ k }} {{ v }} {% endfor %}"
        "{% endif %}{% endfor %}"
    )
    call = {"type": "function", "function": {"name": "w10", "arguments": '{"w12": "w13"}'}}
    turns = [
        {"role": "user", "content": [{"type": "text", "text": "a"}], "tool_calls": None},
        {"role": "assistant", "content": None, "thinking": "w11", "tool_calls": [call]},
    ]
    row = {"messages": turns, "tools": json.dumps([{"function": {"name": "w10"}}])}
    samples = encode([row], template, samples=1)
    assert (ids_of(samples), samples.notices) == ([[10, 4, 11, 10, 12, 13]], ())
    plain = encode([row], samples=1)
    assert ids_of(plain) == [[1, 2, 4, 3]]
    assert [each.split("place for ")[1] for each in plain.notices] == [
        "tools",
        "reasoning",
        "tool calls",
    ]


def test_short_rows_are_packed_into_full_ones(encode):
    samples = encode(["a", "b b", "c c c", "a", "b"], length=8, pack=True)
    assert ids_of(samples) == [[1, 4, 9, 1, 5, 5, 9, 1], [1, 4, 9, 1, 5]]
    assert samples.counts() == {"rows": 2, "tokens": 13, "cut": 1, "skipped": 0, "packed_from": 5}
    many = encode(Mix([["a"] * 999, [[5, 9]] * 999]), length=15, samples=4, pack=True)
    assert [len(row) for row in ids_of(many)] == [15] * 4
    assert min(many.counts()["rows_per_source"]) > 0


def test_one_row_is_shown_as_the_model_sees_it(encoder, encode, tmp_path):
    samples = encode([{"instruction": "a", "output": "b"}])
    assert samples.preview(encoder()) == "first row (5 tokens): <s> user a assistant b"
    assert len(encode(["w100 " * 500], length=400).preview(encoder())) < 450
    assert samples.preview(Encoder(tmp_path, None, False)).endswith(": 1 2 4 3 5")


def test_an_image_may_be_held_in_the_row():
    Image.new("RGB", (3, 2)).save(stored := io.BytesIO(), "PNG")
    address = "data:image/png;base64," + base64.b64encode(stored.getvalue()).decode()
    rows = [{"text": "a", "image": each} for each in ({"bytes": stored.getvalue()}, address)]
    chosen = select_rows(rows, Sampling()).rows
    assert [open_image(row.images[0], row.where).size for row in chosen] == [(3, 2)] * 2


def test_a_seed_fixes_the_draw():
    def draw(seed):
        chosen = select_rows([[n] for n in range(1000)], Sampling(samples=5, seed=seed))
        return [row.ids for row in chosen.rows]

    assert draw(1) == draw(1) != draw(2)


def save_processor(source, **settings):
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32),
        tokenizer(extra_special_tokens={"image_token": "<image>"}),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        **settings,
    )
    processor.save_pretrained(source)
    return processor


@pytest.mark.parametrize("schedule", ["pipeline", "sequential"])
def test_rows_with_images_go_through_the_processor_and_the_tower(run, tiny, tmp_path, schedule):
    source = shutil.copytree(tiny("llava"), tmp_path / "model")
    processor = save_processor(source)
    torch.manual_seed(0)
    images = [Image.fromarray(torch.randint(256, (40, 40, 3)).byte().numpy()) for _ in range(6)]
    with (tmp_path / "rows.jsonl").open("w") as file:
        for at, image in enumerate(images):
            image.save(tmp_path / f"{at}.png")
            print(json.dumps({"text": f"<image> a w{at + 7}", "image": f"{at}.png"}), file=file)
    check_export(run(source, data=tmp_path / "rows.jsonl", schedule=schedule)[0], source)
    out, report = run(source, data=tmp_path / "rows.jsonl", schedule=schedule, correction=False)
    assert report["data"]["tokens"] == 6 * 19

    model, seen = load(source), []
    layer = model.model.language_model.layers[0].self_attn.q_proj
    layer.register_forward_pre_hook(lambda _, args: seen.append(args[0][0].detach()))
    for at, image in enumerate(images):
        model(**processor(text=f"<image> a w{at + 7}", images=image, return_tensors="pt"))
    x, settings = torch.cat(seen), SolverSettings(grid=IntGrid(bits=4, group_size=32))
    (expected,) = solve(layer.weight.detach()[None], (x.T @ x)[None], settings, torch.float32)
    (ours,) = (v for k, v in decode(out).items() if "language" in k and ".0.self_attn.q_" in k)
    assert torch.isclose(ours, expected.quantized.dense(), atol=1e-6).float().mean() > 0.95


def test_the_answers_of_rows_with_images_count(run, tiny, tmp_path):
    source = shutil.copytree(tiny("llava", layers=2), tmp_path / "model")
    template = (
        "{% for m in messages %}{{ m.role }} {% for p in m.content %}"
        "{{ '<image>' if p.type == 'image' else p.text }} {% endfor %}{% endfor %}"
    )
    save_processor(source, chat_template=template)
    turns = [{"role": "user", "content": "a w20"}, {"role": "assistant", "content": "b c w21"}]
    rows = [{"messages": turns, "image": Image.new("RGB", (40, 40), "teal")}, {"messages": turns}]
    sampling = Sampling(shuffle=False, assistant_only=True)
    config = transformers.AutoConfig.from_pretrained(source)
    samples = make_samples(select_rows(rows, sampling), Encoder(source, config, False), 64)
    assert [len(row) for row in ids_of(samples)] == [24, 7]
    for inputs, mask in zip(samples.inputs, samples.masks, strict=True):
        assert inputs["input_ids"][mask].tolist() == [5, 6, 21]
    for schedule in ("pipeline", "sequential"):
        _, report = run(source, data=rows, schedule=schedule, assistant_only=True, samples=2)
        assert {module["tokens"] for module in report["modules"]} == {6}
