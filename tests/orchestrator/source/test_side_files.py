"""An export takes what loaders read from its source, and no credential or local path."""

import json
import shutil

import pytest
import yaml

from orchestrator import InputError, ShardedModel, plan_job, verify
from orchestrator.base.secrets import clean_document, clean_settings, first_secret

TOKEN = "hf_" + "Madeup12" * 4
RANDOM = "0123456789abcdef" * 2
PLAIN = {"data": None, "method": "rtn"}
KEPT = """LICENSE LICENSE-MODEL MODEL_LICENSE.pdf Notice.txt THIRD_PARTY_NOTICES.md README.md
    README_zh.md USE_POLICY.md .gitattributes merges.txt special_tokens_map.json added_tokens.json
    qwen.tiktoken tekken.json tokenizer.model.v3 tokenizer.jsonl spiece.model spk_dict.pt
    params.json chat_template.jinja additional_chat_templates/tools.jinja sentence_bert_config.json
    pooling/config.json 2_Dense/config.json 2_Dense/pytorch_model.bin speech_tokenizer/config.json
    speech_tokenizer/model.safetensors custom_generate/generate.py own_st.py helpers.py
    parts/__init__.py parts/inner.py words.csv assets/mel.npz own.vocab"""
WRITTEN = {
    "modules.json": '[{"path": "", "type": "own_st.Encoder"}, {"path": "pooling"}]',
    "video_preprocessor_config.json": json.dumps(
        {"auto_map": {"A": "own.B"}, "vocab_file": "own.vocab", "train_file": "train.json"}
    ),
    "own.py": "from .helpers import a\nfrom .parts.inner import b\nWORDS = 'words.csv'\n"
    "MEL = join('assets', 'mel.npz')\nif __name__ == '__main__':\n    open('notes.txt')",
}
LEFT_OUT = """.env .git/config prod.env hf_token.txt keys/id_rsa optimizer.pt training_args.bin
    checkpoint-5/config.json m.nemo consolidated.00.pth original/x.pth best.pt train.jsonl
    sets/more.parquet draft/config.json draft/model.safetensors train.json notes.txt args.json
    ds_config.json train.py modeling_unused.py data_processing_v2.py figures/plot.png tokenizer.log
    license_key.txt readme_private.txt speech_tokenizer/corpus.txt pooling/run.sh assets/me.txt"""


@pytest.fixture
def source(tiny, tmp_path):
    return shutil.copytree(tiny(layers=1), tmp_path / "source")


def write(folder, names, text="{}"):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def add_settings(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def everything_in(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_each_file_is_copied_and_counted_or_named_in_one_notice(run, source, rows):
    bare = plan_job(source, group_size=32)["output_bytes"]
    write(source, f"{KEPT} {LEFT_OUT}")
    for name, text in WRITTEN.items():
        write(source, name, text)
    write(source, "rows.json", json.dumps([{"input_ids": row} for row in rows[:2]]))
    (source / "NOTICE").hardlink_to(source / "rows.json")
    (source / "COPYING").symlink_to("nowhere")
    (source / "pooling/up").symlink_to(source)
    job = {"data": source / "rows.json", "group_size": 32}
    plan = plan_job(source, **job)
    out, report = run(source, **job)

    kept = {*KEPT.split(), *WRITTEN, "generation_config.json"}
    written = {"config.json", "recipe.yaml", "model.safetensors.index.json", "README.source.md"}
    assert {each["file"] for each in report["files"]} == kept | written
    copies = {name: out / name for name in kept} | {"README.md": out / "README.source.md"}
    assert all(copy.read_bytes() == (source / name).read_bytes() for name, copy in copies.items())
    nbytes = sum((source / name).stat().st_size for name in kept)
    assert report["copied_bytes"] == plan["copied_bytes"] == nbytes
    added = nbytes - (source / "generation_config.json").stat().st_size
    assert plan["output_bytes"] - bare == added
    names = [*LEFT_OUT.split(), "rows.json", "NOTICE", "COPYING", "pooling/up"]
    assert [name for name in names if (out / name).exists()] == []
    for notices in (plan["notices"], report["notices"]):
        (notice,) = (each for each in notices if "--include-files" in each)
        assert [n for n in names if n not in notice and f"{n.split('/')[0]}/" not in notice] == []


def test_globs_take_files_along_and_those_are_checked_too(run, source):
    write(source, "figures/a.png figures/.env top.png notes.txt")
    out, report = run(source, include_files=["figures/", "*.png"], **PLAIN)
    assert report["included"] == ["figures/a.png", "top.png"]
    assert not (out / "figures/.env").exists() and not (out / "notes.txt").exists()
    with pytest.raises(InputError, match="different --include-files"):
        run(source, out, **PLAIN)
    with pytest.raises(InputError, match=r"--include-files \*\.jpg matches no file"):
        run(source, include_files="*.jpg", **PLAIN)
    write(source, "notes.txt", "a line\n" * 3_000_000 + TOKEN)
    with pytest.raises(InputError, match=r"notes\.txt, line 3000001: this looks like a token"):
        run(source, include_files="notes.txt", **PLAIN)


def test_a_buckets_large_files_are_chosen_and_checked_alike(run, source, bucket):
    write(source, "train.json 2_Dense/config.json plot.png", "x" * (2 << 20))
    write(source, "README.md", "Words.\n" * 300_000 + TOKEN)
    for path in filter(lambda path: path.is_file(), source.rglob("*")):
        bucket.put(f"m/{path.relative_to(source)}", path.read_bytes())
    out, report = run(f"s3://{bucket.name}/m", include_files="*.png", **PLAIN)
    assert report["left_out"] == {"other files": ["train.json"]}
    assert (out / "plot.png").read_bytes() == (out / "2_Dense/config.json").read_bytes()
    assert (out / "README.source.md").read_text().endswith("Words.\n[hidden]")


def test_a_sharded_model_is_saved_by_the_same_rules(source, tmp_path, caplog):
    write(source, "train.json recipe.yaml", TOKEN)
    write(source, "plot.png")
    add_settings(source / "config.json", use_auth_token=TOKEN)
    with ShardedModel.from_pretrained(source, workers=1) as model:
        model.save_pretrained(tmp_path / "out", include_files="*.png")
    assert (tmp_path / "out/plot.png").exists() and "train.json, recipe.yaml" in caplog.text
    assert TOKEN.encode() not in everything_in(tmp_path / "out")


def test_configs_and_the_card_lose_only_their_secrets(run, source):
    before = json.loads((source / "generation_config.json").read_text())
    for name in ("config.json", "generation_config.json"):
        add_settings(source / name, _name_or_path="/srv/PRIVATE/run", wandb_api_key="PRIVATE")
    card = "---\nlicense: mit\nbase_model: {0}\n---\nTuned from [{0}](x) with {1}.\n"
    write(source, "README.md", card.format("/srv/PRIVATE/base", TOKEN))
    out, report = run(source, **PLAIN)
    assert b"PRIVATE" not in everything_in(out) and TOKEN.encode() not in everything_in(out)
    assert json.loads((out / "generation_config.json").read_text()) == before
    assert (out / "README.source.md").read_text() == card.format("[hidden]", "[hidden]")
    assert report["card"]["metadata"]["license"] == "mit"
    assert "config.json (_name_or_path, wandb_api_key)" in report["notices"][0]
    verify(out)


@pytest.mark.parametrize("name", ["own.py", "chat_template.jinja", "vocab.txt"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_secret_in_what_cannot_be_edited_is_refused_before_the_work(source, name, encoding):
    write(source, "processor_config.json", '{"auto_map": {"AutoProcessor": "own.Own"}}')
    (source / name).write_text(f"\n# {TOKEN}\n", encoding)
    with pytest.raises(InputError, match=f"{name}, line 2") as refusal:
        plan_job(source, group_size=32)
    assert TOKEN not in str(refusal.value)


def test_links_bring_in_only_what_their_names_say(run, source, tmp_path):
    write(tmp_path, "blobs/0a1b base/merges.txt base/COPYING", "fine")
    write(tmp_path, "diary .config/NOTICE", "PRIVATE")
    links = {"vocab.txt": "blobs/0a1b", "merges.txt": "base/merges.txt", "LICENSE": "base/COPYING"}
    for name, target in (links | {"README.md": "diary", "NOTICE": ".config/NOTICE"}).items():
        (source / name).symlink_to(tmp_path / target)
    out, report = run(source, **PLAIN)
    assert [(out / name).read_text() for name in links] == ["fine"] * 3
    assert report["left_out"] == {"links to other files": ["NOTICE", "README.md"]}
    assert b"PRIVATE" not in everything_in(out)
    (source / "spiece.model").symlink_to(tmp_path / "diary")
    with pytest.raises(InputError, match=r"spiece\.model is a link to .*diary"):
        run(source, **PLAIN)
    out, _ = run(source, include_files="spiece.model", **PLAIN)
    assert (out / "spiece.model").read_text() == "PRIVATE"


@pytest.mark.parametrize(
    ("text", "schemes"),
    [
        ("dataset: PRIVATE", []),
        ("[PRIVATE", []),
        (
            "scheme: W8A16 # PRIVATE\nearlier: [PRIVATE, {a: PRIVATE}, {scheme: FP8}]",
            ["FP8", "W8A16"],
        ),
    ],
)
def test_only_what_is_understood_as_a_recipe_is_carried_on(run, source, text, schemes):
    write(source, "recipe.yaml", text)
    out, report = run(source, **PLAIN)
    assert b"PRIVATE" not in everything_in(out)
    earlier = yaml.safe_load((out / "recipe.yaml").read_text()).get("earlier", [])
    assert [each["scheme"] for each in earlier] == schemes
    assert any("recipe.yaml is left out" in notice for notice in report["notices"])


@pytest.mark.parametrize(
    "text",
    [
        f"export WANDB_API_KEY={RANDOM}",
        f'os.environ["MY_TOKEN"] = "{RANDOM}"',
        f"vllm serve --api-key {RANDOM}",
        f'wandb.login(key="{RANDOM}")',
        f"https://host/file?sig={RANDOM}&a=1",
        f"Authorization: Bearer {RANDOM}",
        f'{{"source": "a\\n{TOKEN}"}}',
        "aws_secret_access_key: made-up-value",
        "DB_PASSWORD=correcthorse",
        "-----BEGIN RSA PRIVATE" + " KEY-----\nabc\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_a_credential_is_found_wherever_a_file_is_cut(text):
    data = f"first\n{text}\nlast".encode()
    assert {first_secret([data[:at], data[at:]]) for at in range(len(data))} == {2}
    cleaned = clean_document(data)
    assert first_secret([cleaned]) is None and cleaned.endswith(b"\nlast")


def test_what_real_models_hold_raises_no_alarm(monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "password")
    text = f"""token="hf_{"x" * 34}" HF_TOKEN=<your token> api_key="EMPTY" --api-key token-abc123
        api_key=os.environ["OPENAI_API_KEY"] token=hf_token api_key="YOUR_API_KEY" $HF_TOKEN
        "password": 28712, "Ġsecret": 3200, ["password", -11.5] pad_token="reserved_special_token_0"
        eos_token = "<|end_of_text|>" secret = config.watermark_v2 https://user:password@host
        Bearer $API_KEY task-specific-fine-tuning-of-very-large-language-models password: required
        -v ~/.cache/huggingface:/root/.cache/huggingface /home/user/model https://a.org/home/b"""
    assert clean_document(text.encode()) == text.encode()
    settings = {
        "_name_or_path": "meta-llama/Llama-3.1-8B",
        "use_auth_token": True,
        "eos_token": "/end/of/text",
        "api_token": "<api>",
        "additional_special_tokens": ["/no_think", "/api/v1"],
        "id2label": {"0": "/people/person/nationality"},
        "label2id": {"PASSWORD": 1},
        "text_config": {"_name_or_path": "", "num_key_value_heads": 8},
    }
    assert clean_settings(settings) == (settings, [])
