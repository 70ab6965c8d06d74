"""Small inputs that would take hours or gigabytes are refused, and large honest ones are not."""

import gzip
import io
import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pyarrow
import pytest
import transformers
import yaml
from PIL import Image
from pyarrow import feather, parquet
from tokenizers import Tokenizer, models

from orchestrator import InputError, plan_job
from orchestrator.base.settings import Sampling
from orchestrator.data import columnar, files, limits
from orchestrator.data.chat import renderer
from orchestrator.data.encoder import Encoder
from orchestrator.data.images import open_image
from orchestrator.data.rows import select_rows
from orchestrator.data.samples import make_samples
from orchestrator.recipe import load_recipe
from scripts.tiny import token_rows
from workers.formats.decode import TargetIndex

MIB = 1 << 20


@pytest.fixture
def draw(tmp_path, monkeypatch):
    """Draw from a file, under limits that are about a hundredth of the real ones."""
    monkeypatch.setattr(limits, "MAX_EMPTY", 10_000)
    monkeypatch.setattr(limits, "MAX_EXPANDED", 2 * MIB)
    monkeypatch.setattr(columnar, "_BATCH_BYTES", MIB // 8)
    monkeypatch.setattr(columnar, "_MAX_ROW_BYTES", 2 * MIB)
    monkeypatch.setattr(files, "_WHOLE_ROWS", 10_000)

    def call(name, content):
        if isinstance(content, str):
            (tmp_path / name).write_bytes(gzip.compress(content.encode()))
        else:
            write = parquet.write_table if name.endswith("parquet") else feather.write_feather
            write(pyarrow.table(content), tmp_path / name, compression="zstd")
        return select_rows(tmp_path / name, Sampling())

    return call


@pytest.mark.parametrize(
    ("name", "head", "unit", "count"),
    [
        ("a.jsonl.gz", "", "\n", 20_000),
        ("a.jsonl.gz", '{"text": "a"}\n', " \r\n", 20_000),
        ("a.jsonl.gz", "", '{"text": ""}\n', 20_000),
        ("a.txt.gz", "", "a" + "\n" * 5000, 10),
        ("a.txt.gz", "a\n", " " * MIB + "\n", 8),
        ("a.jsonl.gz", "", json.dumps({"text": "a", "unused": "x" * MIB}) + "\n", 8),
        ("a.csv.gz", "id,text\n1,a\n", ",\n", 20_000),
        ("a.csv.gz", "id,text\n1,a\n", "id,text\n", 20_000),
        ("a.json.gz", '[\n{"text": "a"},', "\n", 20_000),
        ("a.json.gz", '{"test": [\n', "0,", 20_000),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_file_of_little_but_filler_is_refused(draw, name, head, unit, count):
    with pytest.raises(InputError, match=rf"{name}, line \d+: .*limit"):
        draw(name, head + unit * count)


def test_sparse_and_repetitive_files_are_read(draw):
    assert len(draw("a.txt.gz", ("a" + "\n" * 50) * 1000).rows) == 512
    shared = [f"{'the same prompt ' * 1000}{at}" for at in range(600)]
    assert len(draw("b.txt.gz", "\n".join(shared)).rows) == 512
    assert len(draw("a.parquet", {"text": shared[:3] * 200}).rows) == 512


def test_a_draw_stops_in_a_small_file_of_countless_rows(draw):
    assert "the draw is from its first 10,0" in draw("a.txt.gz", "a\n" * 100_000).notices[0]
    assert "its first 512 rows" in draw("a.txt.gz", ("a" + "\n" * 50) * 2000).notices[0]


def repeated(text, count):
    return pyarrow.DictionaryArray.from_arrays([0] * count, [text])


def one_conversation(contents):
    roles = repeated("user", len(contents))
    turns = pyarrow.StructArray.from_arrays([roles, contents], ["role", "content"])
    return pyarrow.ListArray.from_arrays([0, len(turns)], turns)


EXPANDING = {
    "one value": lambda: {"text": ["a" * (8 * MIB)]},
    "one value among many": lambda: {"text": ["a" * (8 * MIB), *"bc" * 100]},
    "a run": lambda: {"input_ids": [[0] * MIB]},
    "nulls": lambda: {"text": pyarrow.nulls(20_000, pyarrow.string())},
    "a dictionary in one row": lambda: {"messages": one_conversation(repeated("a" * MIB, 99))},
}


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
@pytest.mark.parametrize("kind", EXPANDING)
def test_a_small_table_that_expands_is_refused(draw, name, kind):
    with pytest.raises(InputError, match=f"{name}.*limit"):
        draw(name, EXPANDING[kind]())


def test_an_arrow_batch_is_refused_before_it_is_decompressed(draw, monkeypatch):
    monkeypatch.setattr(columnar, "_expanded_bytes", None)
    with pytest.raises(InputError, match=r"expand to 8\.0 MiB"):
        draw("a.arrow", {"text": ["a"], "unused": ["a" * (8 * MIB)]})


@pytest.mark.parametrize("text", [pyarrow.large_string(), pyarrow.string_view()])
def test_every_layout_of_a_column_is_measured_and_read(draw, text):
    columns = {
        "text": pyarrow.array(["a" * 20, None, "b"], text),
        "tools": pyarrow.array([[("k", 1)]] * 3, pyarrow.map_(pyarrow.string(), pyarrow.int8())),
        "system": pyarrow.array(["s", None, "s"]).dictionary_encode(),
        "labels": pyarrow.array([[1, 2]] * 3, pyarrow.list_(pyarrow.int8(), 2)),
    }
    for name in ("a.arrow", "a.parquet"):
        assert sorted(row.text for row in draw(name, columns).rows) == ["a" * 20, "b"]


def test_a_small_image_of_too_many_pixels_is_refused():
    Image.new("1", (9000, 9000)).save(file := io.BytesIO(), "png")
    with pytest.raises(InputError, match=r"row 1: .* more than 67,108,864 pixels"):
        open_image(file.getvalue(), "row 1")


def aliases(levels):
    lines = [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(levels)]
    return "\n".join(["a0: &a0 x", *lines])


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize("column", ["messages", "instruction", "output", "tools"])
@pytest.mark.parametrize("value", [yaml.safe_load(aliases(12)), nested(600)], ids=["wide", "deep"])
def test_a_row_that_is_too_deep_or_repeats_itself_is_refused(column, value):
    cell = [{"role": "user", "content": value}] if column == "messages" else value
    with pytest.raises(InputError, match=r"row 1 of the data: the conversation .* the limit"):
        select_rows([{"instruction": "a", column: cell}], Sampling())


def test_a_recipe_has_the_same_limits_however_it_comes(tmp_path):
    (packed := tmp_path / "a.yaml").write_bytes(gzip.compress(b"# a comment\n" * MIB))
    long_text = f"a: &a {'x' * 500_000}\nignore: [{'*a, ' * 1000}]"
    too_much = [{"earlier": [yaml.safe_load(aliases(12))]}, {"ignore": nested(600)}]
    for recipe in (packed, aliases(12), long_text, *too_much):
        with pytest.raises(InputError, match=r"limit|may have 50,000 values"):
            load_recipe(recipe, {})


@pytest.mark.parametrize("pattern", [r"re:(.|.|.)*\d\d\d\d", "re:(a{9999}){9999}"])
def test_a_pattern_that_backtracks_or_unrolls_is_refused(tiny, pattern):
    with pytest.raises(InputError, match=r"the pattern .* the limit"):
        plan_job(tiny(), method="rtn", group_size=32, ignore=[pattern])
    with pytest.raises(InputError, match=r"the pattern .* the limit"):
        TargetIndex([([pattern], True)]).find("model.layers.0.self_attn.q_proj")


LOOP = "{% for i in range(99999) %}{% for j in range(COUNT) %}{% endfor %}{% endfor %}a"
DOUBLING = "{% set n = namespace(s='ab') %}{% for i in range(40) %}{% set n.s = n.s ~ n.s %}"


@pytest.mark.parametrize(
    "template",
    [
        LOOP.replace("COUNT", "99999"),
        LOOP.replace("COUNT", "99999").replace("{% for i", "{% generation %}{% for i")
        + "{% endgeneration %}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a'.center(messages | length * 10 ** 10) }}",
        "{{ 'a' * (messages | length * 10 ** 7) }}",
        DOUBLING + "{% endfor %}",
    ],
)
def test_a_template_that_runs_away_is_refused_on_any_thread(tmp_path, monkeypatch, template):
    monkeypatch.setattr(renderer, "MAX_SECONDS", 0.5)
    words = Tokenizer(models.WordLevel({"?": 0}, "?"))
    reader = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
    reader.save_pretrained(tmp_path)
    rows = select_rows([{"instruction": "a", "output": "b"}], Sampling(assistant_only=True))
    encoder = Encoder(tmp_path, transformers.LlamaConfig(), False)
    before = psutil.Process().children()
    with ThreadPoolExecutor(1) as pool, pytest.raises(InputError, match=r"chat template .*limit"):
        pool.submit(make_samples, rows, encoder, 16).result()
    assert set(psutil.Process().children()) <= set(before)


@pytest.mark.parametrize(
    ("family", "options", "step", "needed"),
    [
        ("llama", {"scheme": "FP8", "method": "rtn"}, "static scales", 32),
        ("llama", {"scheme": "none", "kv_cache": "fp8"}, "static scales", 32),
        ("llama", {"group_size": 32}, "GPTQ", 8),
        ("mixtral", {"scheme": "none", "prune_experts": 0.25}, "choosing experts", 32),
    ],
)
def test_too_few_tokens_are_refused_unless_they_were_asked_for(tiny, family, options, step, needed):
    for rows in ([[5, 6, 7]], [[5, 6, 7]] * 600):
        with pytest.raises(InputError, match=f"only 3 tokens .*{step} needs at least {needed}"):
            plan_job(tiny(family), rows, **options)
    assert not plan_job(tiny(family), [[5, 6, 7]], samples=1, **options)["problems"]
    assert not plan_job(tiny(family), token_rows([needed]), **options)["problems"]
