"""Files of every format, as people save them. None of this needs a model."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import subprocess
import sys
from pathlib import Path

import pyarrow
import pytest
from hypothesis import HealthCheck, given, settings, strategies
from pyarrow import feather, parquet

from orchestrator import InputError
from orchestrator.base.settings import Sampling
from orchestrator.data import limits, text, text_formats
from orchestrator.data.records import ReadRequest
from orchestrator.data.rows import Source, select_rows
from orchestrator.data.sources import local_paths

SAVED = Path(__file__).parent / "saved"
TEXTS = ['She said "café", then left; fine', "two\nlines,\ta tab", "007", "NA"]
ROWS = [{"id": at, "text": each} for at, each in enumerate(TEXTS)]
TURNS = [{"role": "user", "content": "it's a"}, {"role": "assistant", "content": "b"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=ROWS, delimiter=",", header=None):
    out = io.StringIO()
    writer = csv.writer(out, delimiter=delimiter, lineterminator="\n")
    writer.writerows([header or rows[0], *(row.values() for row in rows)])
    return out.getvalue()


def columnar(write, rows=ROWS):
    out = io.BytesIO()
    write(pyarrow.Table.from_pylist(rows), out)
    return out.getvalue()


def select(source, **options):
    return select_rows(source, Sampling(**{"shuffle": False} | options))


def texts(source, **options):
    return [row.text for row in select(source, **options).rows]


@pytest.fixture
def save(tmp_path):
    def write(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


SAME_ROWS = {
    "a.jsonl": LINES,
    "lines.json": LINES,
    "lines.txt": LINES,
    "old-mac.jsonl": LINES.replace("\n", "\r"),
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2).encode("utf-16"),
    "from-python.json": json.dumps([row | {"score": float("nan"), "hash": 2**70} for row in ROWS]),
    "strings.json": json.dumps(TEXTS),
    "jq.json": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "by": [{"name": "x"}], "anything": ROWS}),
    "nested.json": json.dumps({"data": {"items": ROWS}}),
    "splits.json": json.dumps({"test": [{"text": "no"}], "train": ROWS}),
    "by-id.json": json.dumps({f"r{at}": row for at, row in enumerate(ROWS)}),
    "columns.json": json.dumps({"id": [0, 1, 2, 3], "Text": TEXTS}),
    "pandas.json": json.dumps({"id": dict(enumerate(range(4))), "text": dict(enumerate(TEXTS))}),
    "split.json": json.dumps({"columns": ["id", "text"], "data": list(enumerate(TEXTS))}),
    "utf-32.jsonl": LINES.encode("utf-32"),
    "a.csv": table(),
    "a.tsv": table(delimiter="\t"),
    "one-column.csv": table([{"text": each} for each in TEXTS]),
    "excel.CSV": table(delimiter=";").replace("\n", "\r\n").encode("utf-8-sig"),
    "declared.csv": "sep=;\n" + table(delimiter=";"),
    "unicode-text.txt": table(delimiter="\t").encode("utf-16"),
    "windows.csv": table().encode("cp1252"),
    "titled.csv": "Calibration text, 2024\n\n" + table(header=[" ID", "TEXT "]) + ",\n\n",
    "titled-text.csv": "Text;\n;\n" + table(delimiter=";"),
    "joined.csv": table(ROWS[:2]) + "\ufeff" + table(ROWS[2:]),
    "a.jsonl.gz": gzip.compress(LINES.encode("utf-16")),
    "a.json.gz": gzip.compress(json.dumps(ROWS).encode()),
    "unpacked.jsonl.gz": LINES,
    "a.csv.bz2": bz2.compress(table().encode()),
    "a.tsv.xz": lzma.compress(table(delimiter="\t").encode()),
    "a.jsonl.zst": pyarrow.compress(LINES.encode(), "zstd", asbytes=True),
    "a.parquet": columnar(parquet.write_table),
    "a.parquet.gz": gzip.compress(columnar(parquet.write_table)),
    "a.arrow": columnar(feather.write_feather),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_every_format_gives_the_same_rows_and_the_same_draw(save, name):
    path = save(name, SAME_ROWS[name])
    assert texts(path) == TEXTS
    assert texts(path, shuffle=True, samples=3) == texts(TEXTS, shuffle=True, samples=3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_a_text_file_has_a_row_on_each_line(save, encoding):
    chosen = select(save("a.txt", ' a “b” é \r\n\r\n  \r\n"c", d'.encode(encoding)))
    assert [row.text for row in chosen.rows] == [" a “b” é ", '"c", d']
    said = ("a.txt: not UTF-8, so it was read as Windows-1252",)
    assert chosen.notices == (said if encoding == "cp1252" else ())


@pytest.mark.parametrize("path", sorted(SAVED.glob("[a-z]*")), ids=lambda path: path.name)
def test_files_saved_by_windows_programs_give_the_clean_rows(path):
    assert texts(path) == [
        "A river does most of its work in a few days of each year.",
        "To make a plain loaf, mix 500 g of flour, 350 ml of warm water, 10 g of salt "
        "and a teaspoon of dried yeast.",
        "Café “Noir”; 5 €, paid",
    ]


@pytest.mark.parametrize(
    ("last", "encoding"),
    [
        ("It costs £5, or ½ of that at ±3 °C", "cp1252"),
        ("5 € each", "cp1252"),
        ("José", "cp1252"),
        ("ação é não", "cp1252"),
        ("Hyvää päivää, tänään sää on kaunis ja järvellä näkyy jäätä.", "cp1252"),
        ("ação é não", "utf-8"),
        ("ação é não", "utf-16-le"),
        ("日本語", "utf-8"),
        ("日本語", "utf-16-be"),
    ],
)
@pytest.mark.parametrize("ascii_rows", [1, 3000])
def test_short_and_nearly_ascii_files_are_not_misread(save, last, encoding, ascii_rows):
    rows = ["word " * 100] * ascii_rows + [last]
    assert texts(save("a.txt", "\n".join(rows).encode(encoding)), samples=5000) == rows


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("sample", range(200, 228, 4))
def test_the_sample_for_the_encoding_may_end_in_a_character(save, monkeypatch, encoding, sample):
    monkeypatch.setattr(text, "_SAMPLE", sample)
    rows = ["a good day 😀 €"] * 40
    assert texts(save("a.txt", "\n".join(rows).encode(encoding))) == rows


FRENCH = "Le café était très agréable, même en été, près de la forêt."


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
@pytest.mark.parametrize("bad", [b"\xc3", b"\xff", b"caf\xe9", b"it\x92s"])
@pytest.mark.parametrize(("before", "after"), [(0, 1), (0, 200), (1, 0), (200, 0), (100, 100)])
def test_one_bad_byte_in_utf8_is_refused_by_its_line(save, name, bad, before, after):
    lines = [b"text", *[FRENCH.encode()] * before, bad, *[FRENCH.encode()] * after]
    with pytest.raises(InputError, match=f"line {before + 2}: not UTF-8"):
        select(save(name, b"\n".join(lines)))


@pytest.mark.parametrize("english_rows", [0, 300])
@pytest.mark.parametrize(
    ("row", "encoding"),
    [
        ("Dzień dobry, to jest piękny dzień w Łodzi.", "cp1250"),
        ("Ő nagyon erős, és gyönyörű a kertje.", "cp1250"),
        ("Teşekkür ederim, değil mi, çok güzel bir gün.", "cp1254"),
        ("Жизнь прекрасна", "cp1251"),
        ("Καλημέρα κόσμε", "cp1253"),
        ("今天天气很好", "gbk"),
        (FRENCH, "mac_roman"),
        (FRENCH, "cp850"),
        ("£5 ½ ±3 °C", "cp1252"),  # with no word to go by
    ],
)
def test_another_code_page_is_refused_until_it_is_named(save, row, encoding, english_rows):
    rows = ["The river does most of its work in a few days."] * english_rows + [row]
    path = save("a.txt", "\n".join(rows).encode(encoding))
    with pytest.raises(InputError, match=f"line {len(rows)}: not UTF-8.*,encoding="):
        select(path)
    named = select(f"{path},encoding={encoding}")
    assert [each.text for each in named.rows] == rows and not named.notices


@pytest.mark.parametrize("name", ["a.jsonl", "array.json", "a.csv"])
def test_every_text_format_takes_an_encoding(save, name):
    content = json.dumps(ROWS, ensure_ascii=False) if name == "array.json" else SAME_ROWS[name]
    assert texts(Source(save(name, content.encode("cp850")), encoding="CP850")) == TEXTS


def test_an_encoding_must_exist_and_apply(save):
    for encoding in ("latin-99", "hex", ""):
        with pytest.raises(InputError, match="unknown encoding"):
            select(f"{save('a.txt', 'a')},encoding={encoding}")
    with pytest.raises(InputError, match="has no encoding 'cp1250' to choose"):
        select(f"{save('a.parquet', SAME_ROWS['a.parquet'])},encoding=cp1250")


@pytest.mark.parametrize("chunk", [1, 7, 1000])
def test_text_that_looks_like_loose_json_is_left_alone(save, monkeypatch, chunk):
    monkeypatch.setattr(text_formats, "_CHUNK", chunk)
    kept = ['{"a": NaN,}', "[1,],,]", r"\ud83d", "😀", ": NaN"]
    rows = [{"text": each, "score": float("nan")} for each in kept]
    assert texts(save("a.json", json.dumps(rows))) == kept


NUMBERED = [{"id": at, "text": f"row {at}" if at % 7 else ""} for at in range(300)]
NUMBERED_FILES = {
    "a.jsonl": "\n\n".join(map(json.dumps, NUMBERED)),
    "a.json": json.dumps({"data": NUMBERED}, indent=1),
    "a.csv.gz": gzip.compress(table(NUMBERED).encode()),
    "a.txt": "\n".join(row["text"] for row in NUMBERED),
    "a.parquet": columnar(parquet.write_table, NUMBERED),
}


@pytest.mark.parametrize("name", NUMBERED_FILES)
def test_a_seed_draws_the_rows_that_it_drew_in_the_released_version(save, name):
    drawn = texts(save(name, NUMBERED_FILES[name]), shuffle=True, samples=6, seed=3)
    assert drawn == [f"row {at}" for at in (284, 215, 272, 132, 246, 8)]


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_cells_may_hold_turns_and_ids(save, spell):
    rows = [
        {"messages": spell(TURNS), "tools": spell([{"name": "f"}]), "Input IDs": ""},
        {"messages": "", "tools": "", "Input IDs": spell([1, 2])},
        {"messages": "", "tools": "", "Input IDs": "[3 4\n 5]"},
    ]
    chat, *ids = select(save("a.csv", table(rows))).rows
    assert (chat.messages, chat.tools) == (TURNS, [{"name": "f"}])
    assert [row.ids for row in ids] == [[1, 2], [3, 4, 5]]


def test_loosely_written_tables_keep_their_text(save):
    assert texts(save("a.tsv", 'id\ttext\n1\t"Go," he said\n2\tb')) == ['"Go," he said', "b"]
    assert texts(save("a.csv", "text\na, b; c\n")) == ["a, b; c"]
    assert texts(save("b.csv", 'id, text\n1, "a, b"\n')) == ["a, b"]
    short = select(save("short.csv", "id,text\n1,a\nTotal\n"))
    assert short.skipped == 1 and "line 3 of short.csv has fewer cells" in short.notices[0]
    assert texts(save("c.csv", f"id,text\n1,{'x' * 200_000}\n")) == ["x" * 200_000]


def test_json_by_columns_keeps_each_row_together(save):
    columns = {"input_ids": [[1, 2], [3, 4]], "attention_mask": [[1, 1], [1, 0]]}
    assert [row.ids for row in select(save("a.json", json.dumps(columns))).rows] == [[1, 2], [3]]
    sums = save("sums.json", json.dumps({"instruction": ["1+1"], "output": [2]}))
    assert select(sums).rows[0].messages[1]["content"] == "2"
    for name, value in {"row.json": {"messages": TURNS}, "chats.json": [TURNS]}.items():
        assert [row.messages for row in select(save(name, json.dumps(value))).rows] == [TURNS]


def test_parquet_does_not_lend_one_turn_the_fields_of_another(save):
    call = {"role": "assistant", "content": "", "tool_calls": [{"arguments": {"a": 1}}]}
    other = {"role": "assistant", "content": "", "tool_calls": [{"arguments": {"b": 2}}]}
    chats = [[TURNS[0], call], [TURNS[0], other]]
    path = save("a.parquet", columnar(parquet.write_table, [{"messages": c} for c in chats]))
    assert [row.messages for row in select(path).rows] == chats


@settings(max_examples=25, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    strategies.lists(strategies.text(min_size=1).filter(str.strip), min_size=1), strategies.data()
)
def test_a_document_is_read_alike_wherever_its_chunks_end(save, monkeypatch, strings, data):
    monkeypatch.setattr(text_formats, "_CHUNK", data.draw(strategies.integers(1, 50)))
    rows = [{"score": -1.5e-7, "text": each, "ok": None} for each in strings]
    assert texts(save("a.json", json.dumps({"n": 1.25e30, "data": rows}, indent=1))) == strings


@pytest.mark.parametrize("chunk", [2200, 2600, 1 << 18])
def test_ijson_is_never_given_an_integer_that_python_refuses(save, monkeypatch, chunk):
    monkeypatch.setattr(text_formats, "_CHUNK", chunk)
    document = text_formats.JsonDocument(
        save("a.json", '[{"n": %s}]' % ("9" * 4301)), "utf-8", ReadRequest("a")
    )
    given = b"".join(iter(lambda: document.read(1), b""))
    assert max(map(len, re.findall(rb"[0-9]+", given))) <= 4300
    assert given.count(b"9") == 4301


def test_a_text_of_many_digits_is_read_whole(save):
    strings = ["pi: " + "3141592653" * 1000, "\x01" + "7" * 5000]
    assert texts(save("a.json", json.dumps([{"text": each} for each in strings]))) == strings


BROKEN = [
    ("a.jsonl", '{"text": "a"\n{"text": "b"}', "a.jsonl, line 1: not valid JSON"),
    ("a.jsonl", '{"text": "a", "Text": "b"}', "line 1: has the columns 'text' and 'Text'"),
    ("a.jsonl", '{"messages": [{"role": "user", "said": "a"}]}', "line 1: a turn has no content"),
    ("a.json", '[\n{"text": "a"}\n{"text": "b"}]', "a.json, line 3: not valid JSON"),
    ("a.json", '[\n{"text": "a"},\n{"text":\n', "line 4: not valid JSON .*premature EOF"),
    ("a.json", '[{"text": "a"},\n{"text": 1}]', "line 2, row 2: text must be a string"),
    ("a.json", b'[\n\n{"text": "\xe9"}]', "line 3: not UTF-8"),
    ("a.json", "[" * 100_000, "line 1: not valid JSON .nested too deeply"),
    ("a.json", '[\n{"text": "a", "n": %s}]' % ("9" * 5000), "line 2: a number is too long"),
    ("a.json", '[{"text": "a"},\n{"text": "b', "line 2: not valid JSON .*premature EOF"),
    ("a.json", '[{"text": "a"},\n]', "a.json, line 2: not valid JSON"),
    ("a.json", '[\n{"text": "a", "scores": [NaN]}]', "a.json, line 2: not valid JSON"),
    ("a.json", '{"instruction": ["a"], "output": []}', "the columns differ in length"),
    ("a.csv", "Report\n\ntitle;body\na;b\nc;d\n", "line 3: found the columns title, body"),
    ("a.csv", "kind,body\ntext,a\ntext,b\n", "line 1: found the columns kind, body"),
    ("a.csv", 'id,text\n1,"a\nb"\n2,c, d\n', "line 4: 3 cells, but the header has 2"),
    ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3: a quote is never closed"),
    ("a.csv", "text,text\na,b\n", "line 1: two columns are named 'text'"),
    ("a.csv", "id,text\n", "a.csv has no usable rows"),
    ("a.csv", "input_ids\n[1 2 ... 9]\n", "line 2: input_ids must be a list of whole numbers"),
    ("a.txt", ("a\n" + "жизнь прекрасна\n" * 9).encode("cp1251"), "line 2: not UTF-8"),
    ("a.txt", "a\nこんにちは".encode("shift-jis"), "line 2: not UTF-8"),
    ("a.txt", "日本語です。\n".encode() + "é".encode("cp1252"), "line 2: not UTF-8"),
    ("a.txt", "", "no usable rows"),
    ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "damaged or cut short"),
    ("a.jsonl.zst", SAME_ROWS["a.jsonl.zst"][:12] + b"\xff" * 99, "damaged or cut short"),
    ("a.parquet", columnar(parquet.write_table)[:-20], "not a whole Parquet file"),
    ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ("a.xlsx", b"PK\x03\x04\0\0", "save the sheet as CSV"),
    ("notes", "some prose\n", "the name gives no other format"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[each[2] for each in BROKEN])
def test_a_broken_file_is_refused_with_its_line_and_cause(save, name, content, message):
    with pytest.raises(InputError, match=message) as refusal:
        select(save(name, content))
    assert name in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "%s"}'),
        ("a.json", '[\n{"text": "%s"}]'),
        ("a.csv", 'id,text\n1,"%s"'),
    ],
)
def test_a_row_over_the_limit_is_refused(save, monkeypatch, name, content):
    for module in (text, text_formats, limits):
        monkeypatch.setattr(module, "MAX_LINE", 1000)
    with pytest.raises(InputError, match=r"line 2.*longer than 1,000 characters"):
        select(save(name, content % ("x" * (1 << 20))))


@pytest.mark.parametrize(
    ("name", "head", "unit", "end"),
    [
        ("a.csv", 'id,text\n1,"', "a\n", '"\n'),
        ("a.json", '[{"text": "a", "unused": [', "0,\n", "0]}]"),
        ("a.json", '[{"text": "a", "unused": [', "{},", "0]}]"),
    ],
)
def test_a_row_of_too_many_lines_is_refused(save, monkeypatch, name, head, unit, end):
    for module in (text_formats, limits):
        monkeypatch.setattr(module, "MAX_ROW_LINES", 1000)
    monkeypatch.setattr(text_formats, "_CHUNK", 100)
    assert len(texts(save(name, head + unit * 900 + end))) == 1
    with pytest.raises(InputError, match=r"more than 1,000 lines.*the limit for a row"):
        select(save(name, head + unit * 2000))


def test_the_limit_on_lines_holds_for_each_row_alone(save, monkeypatch):
    monkeypatch.setattr(text_formats, "MAX_ROW_LINES", 10)
    assert texts(save("a.csv", "id,text\n" + '1,"a\nb"\n' * 20)) == ["a\nb"] * 20
    assert texts(save("a.json", json.dumps([{"text": "a"}] * 20, indent=1))) == ["a"] * 20


def test_a_column_settles_doubt(save):
    row = {"text": "a", "Messages": TURNS, "Body": "[1]", "q": "it's a", "r": "b", "m": {"x": "c"}}
    path = save("a.jsonl", json.dumps(row))
    assert "both turns and text" in select(path).notices[0]
    assert [texts(path, column=name) for name in ("text", "body", "m.x")] == [["a"], ["[1]"], ["c"]]
    assert select(path, column="q+r").rows[0].messages == TURNS
    assert texts(f"{save('a.csv', table(header=['n', 'Body']))},column=body") == TEXTS
    with pytest.raises(InputError, match=r"line 1: found .* not 'Bodi' \(did you mean 'Body'"):
        select(path, column="Bodi")


def test_a_folder_or_a_glob_gives_its_data_files_in_order(save, tmp_path):
    parts = [save("part-2.txt", "a"), save("part-10.csv", "text\nb"), save("z/c.jsonl", '"c"')]
    for aside in ("README.md", "LICENSE.txt", ".git/a.txt", "out.partial/a.txt", "load.py"):
        save(aside, "not data")
    (tmp_path / "z" / "loop").symlink_to(tmp_path)
    assert texts(tmp_path) == ["a", "b", "c"]
    assert select(tmp_path).notices == (
        f"{tmp_path.name}: not read, as not named like data: load.py",
    )
    assert texts(f"{tmp_path}/part-*") == ["a", "b"]
    assert local_paths(f"{tmp_path}/part-*,weight=2") == parts[:2]
    assert texts(str(save("odd[1],weight=2.txt", "d"))) == ["d"]
    with pytest.raises(InputError, match="no file matches"):
        select(f"{tmp_path}/*.parquet")


def test_a_folder_has_splits_by_its_names(save, tmp_path):
    save("train-0.txt", "a\nb\nc")
    path = save("test-0.txt", "d")
    assert (texts(tmp_path), texts(tmp_path, split="test")) == (["a", "b", "c"], ["d"])
    assert texts(tmp_path, split="train[1:2]") == ["b"]
    with pytest.raises(InputError, match="no file named for the split dev"):
        select(tmp_path, split="dev")
    with pytest.raises(InputError, match="has no split 'train' to choose"):
        select(path, split="train")


def test_reading_text_imports_no_heavy_library(save):
    code = (
        "import sys; from orchestrator.data.rows import select_rows; "
        "from orchestrator.base.settings import Sampling; select_rows(sys.argv[1], Sampling()); "
        "heavy = {'torch', 'ray', 'obstore', 'datasets', 'pyarrow', 'pandas', 'PIL'}; "
        "print(heavy & set(sys.modules))"
    )
    command = [sys.executable, "-c", code, save("a.csv", table())]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[3]) == b"set()\n"


def test_ids_may_be_saved_as_a_tokenizers_batch_of_one(save):
    path = save("a.jsonl", '{"input_ids": [[4, 5, 6]], "attention_mask": [[1, 1, 0]]}\n' * 2)
    assert [row.ids for row in select_rows(path, Sampling()).rows] == [[4, 5], [4, 5]]
