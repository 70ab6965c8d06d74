import shutil

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from orchestrator import InputError, plan_job, verify

THEIRS = "---\nlicense: other\nlicense_name: tiny-1.0\nlanguage: [no, en]\n---\n# Tiny\n"


@pytest.fixture
def source(tiny, tmp_path):
    """As the Hub's cache has a model."""
    return shutil.copytree(tiny(layers=1), tmp_path / "models--maker--tiny/snapshots" / ("a" * 40))


@pytest.mark.parametrize(
    "saved", [THEIRS.encode(), THEIRS.replace("\n", "\r\n").encode("utf-8-sig")], ids=["lf", "bom"]
)
def test_the_card_says_what_was_made_from_what(source, run, rows_file, tmp_path, saved):
    (source / "README.md").write_bytes(saved)
    out, report = run(source, data=rows_file, eval_data=rows_file)
    card = ModelCard.load(out / "README.md")
    assert card.data.base_model == "maker/tiny"
    assert card.data.get("base_model_relation") == "quantized"
    assert (card.data.license, card.data.license_name) == ("other", "tiny-1.0")
    assert card.data.language == ["no", "en"]
    for fact in ("rows.jsonl", f"{report['evaluation']['kl']:.5f}", "vllm serve .", "W4A16"):
        assert fact in card.text
    assert str(tmp_path.parent) not in card.content
    assert (out / "README.source.md").read_bytes() == saved

    again, _ = run(out, data=None, method="rtn")
    assert ModelCard.load(again / "README.md").data.license == "other"
    assert (again / "README.source.md").read_bytes() == saved
    assert (again / "README.source-2.md").read_text() == card.content
    verify(again)


def test_users_text_stays_text(tiny, run, rows_file, tmp_path):
    name = "`<img src=x> [a](b) *c* {{ 7*7 }} ``` | #"
    source = shutil.copytree(tiny(layers=1), tmp_path / name)
    (source / "README.md").write_text('---\nlicense: "mit\\n---\\n<script>"\n---\n')
    data = shutil.copy(rows_file, tmp_path / f"{name}.jsonl")
    pattern = "re:.*q_proj|.*k_proj|.*v_proj|\n```\n<b>bold</b>"
    out, _ = run(source, data=data, eval_data=data, ignore=pattern)
    card = ModelCard.load(out / "README.md")
    assert card.data.license.startswith("mit") and card.data.base_model is None
    blocks = MarkdownIt("gfm-like", {"linkify": False}).parse(card.text)
    tokens = [*blocks, *(child for block in blocks for child in block.children or ())]
    assert not {each.type for each in tokens} & {"html_block", "html_inline", "em_open", "image"}
    assert [t.attrs["href"] for t in tokens if t.type == "link_open"] == ["README.source.md"]
    spans = [each.content for each in tokens if each.type == "code_inline"]
    assert spans[:3] == [name, f"{name}.jsonl", f"{name}.jsonl"]
    assert "<b>bold</b>" in [each.content for each in tokens if each.type == "fence"][-1]


def test_a_sources_unreadable_metadata_is_a_notice(source, run):
    (source / "README.md").write_text("---\nlicense: [mit\n---\n")
    out, report = run(source, data=None, method="rtn")
    assert any("states no licence" in each for each in report["notices"])
    assert ModelCard.load(out / "README.md").data.license is None


def test_a_mistake_in_another_entry_does_not_lose_the_licence(source, run):
    (source / "README.md").write_text("---\ntitle: a: b: [\nlicense: mit\nlanguage:\n- en\n---\n")
    out, report = run(source, data=None, method="rtn")
    assert not report["notices"]
    data = ModelCard.load(out / "README.md").data
    assert (data.license, data.language) == ("mit", ["en"])


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    "metadata",
    ["tags: " + "[" * 5000 + "]" * 5000, "tags:\n" + "- " * 5000 + "x", BOMB + "language: *a40"],
    ids=["brackets", "dashes", "aliases"],
)
def test_excessive_metadata_is_refused_before_the_work(source, metadata):
    (source / "README.md").write_text(f"---\n{metadata}\n---\n")
    with pytest.raises(InputError, match=r"metadata of .*README\.md is too large"):
        plan_job(source, group_size=32)


def test_a_card_with_many_results_is_read(source, run):
    results = "  - task: {type: a}\n    metrics: [{type: b, value: 1}]\n" * 6000
    (source / "README.md").write_text(f"---\nmodel-index:\n{results}license: mit\n---\n")
    assert run(source, data=None, method="rtn")[1]["card"]["metadata"]["license"] == "mit"
