import json

from scripts.benchmarks import texts

BODY = "Otters swim . " * 300
OTTER = f"= Otter = \n \n {BODY}\n \n = = Diet = = \n \n Where x \n = 1 and y = \n 2 ."
STUB = "= Stub = \n \n Too short ."
HERON = f"= Heron = \n \n {BODY}\n \n = = Notes = ="


def raw(*articles):
    return " \n" + "".join(f" {article} \n \n \n" for article in articles)


def rows(path):
    return [json.loads(line)["text"] for line in path.read_text().splitlines()]


def test_each_long_article_is_a_row_with_its_sections_and_formulas(tmp_path):
    valid = tmp_path / "wiki.valid.raw"
    valid.write_text(raw(OTTER, STUB, HERON))
    test = tmp_path / "wiki.test.raw"
    test.write_text(raw(HERON))
    out = tmp_path / "out"
    texts.main([str(out), "--wikitext", str(valid), str(test)])
    assert rows(out / "validation.jsonl") == [OTTER, HERON]
    assert rows(out / "test.jsonl") == [HERON]
    assert len(rows(out / "other.jsonl")) == 12


def test_the_hubs_rows_give_the_same_articles(monkeypatch):
    lines = [line if line.strip() else "" for line in raw(OTTER, HERON).splitlines(keepends=True)]
    monkeypatch.setattr("datasets.load_dataset", lambda *_, split: {"text": lines})
    assert texts.articles(texts.download("test")) == [OTTER, HERON]
