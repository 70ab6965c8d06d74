"""Which files of a model's folder a loader reads: by their names, and by what refers to them.

The kinds of file are globs on the relative path. A model's code is parsed, and never run.
"""

import ast
import json
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from fnmatch import translate
from functools import cache
from typing import Any


def _globs(patterns: str) -> tuple[str, ...]:
    return tuple(patterns.split())


def _anywhere(patterns: str) -> tuple[str, ...]:
    """Return globs that match at the top of the model's folder, and in any folder below."""
    return tuple(start + each for each in patterns.split() for start in ("", "*/"))


CARD = "README.md"
SOURCE_CARDS = "README.source*.md"
# Any of these can name the model's own code in an `auto_map`.
CONFIGS = _globs("""config.json tokenizer_config.json processor_config.json preprocessor_config.json
    video_preprocessor_config.json""")
# What transformers' tokenizers read, over all its families.
TOKENIZER_FILES = _globs("""tokenizer_config.json tokenizer.json special_tokens_map.json
    added_tokens.json chat_template.jinja vocab.json merges.txt vocab.txt tokenizer.model
    tiktoken.model tekken.json spiece.model sentencepiece.bpe.model sentencepiece.model spm.model
    spm_char.model source.spm target.spm target_vocab.json vocab-src.json vocab-tgt.json
    entity_vocab.json bpe.codes dict.txt word_shape.json word_pronunciation.json
    prophetnet.tokenizer normalizer.json emoji.json byte_maps.json""")
OTHER_SETTINGS = _globs("""generation_config.json chat_template.json audio_tokenizer_config.json
    adapter_config.json hf_quant_config.json quantize_config.json""")
ADAPTER = _globs("adapter_config.json adapter_model.*")
PICKLED_WEIGHTS = _globs("pytorch_model*.bin pytorch_model.bin.index.json")
# What transformers, vLLM, PEFT or sentence-transformers would read if they found it.
LOADED = (
    *CONFIGS,
    *TOKENIZER_FILES,
    *OTHER_SETTINGS,
    *ADAPTER,
    *PICKLED_WEIGHTS,
    *_globs("""model.safetensors* params.json modules.json sentence_bert_config.json
        config_sentence_transformers.json additional_chat_templates/* *_tokenizer/* tokenizer.*
        *.tiktoken modeling_*.py configuration_*.py tokenization_*.py *processing_*.py"""),
)
# The next lists say what an export takes from its source, beside what the model itself names.
SIDE_FILES = (
    *CONFIGS,
    *TOKENIZER_FILES,
    *_globs("""generation_config.json chat_template.json chat_template*.jinja
        audio_tokenizer_config.json tokenizer.model.v[0-9]* tokenizer.[0-9]*.json tokenizer.jsonl
        *.tiktoken tekken*.json params.json modules.json sentence_*_config.json router_config.json
        config_sentence_transformers.json spk_dict.pt sparse_linear.pt colbert_linear.pt
        alphabet.json adapter.*.bin speaker_embeddings_path.json"""),
)
_NESTED_SIDE_FILES = _globs("""additional_chat_templates/*.jinja custom_generate/requirements.txt
    speaker_embeddings/*.npy language_model/attrs.json language_model/unigrams.txt
    language_model/*.arpa language_model/*gram*.bin""")
# A processor's second tokenizer and the modules of sentence-transformers each have a folder.
_PART_FOLDERS = _globs("*_tokenizer/ [0-9]_pooling/ [0-9]_dense/ [0-9]_normalize/")
_PART_FILES = (
    *SIDE_FILES,
    *PICKLED_WEIGHTS,
    *_globs("""model.safetensors model-*.safetensors model.safetensors.index.json cnn_config.json
        lstm_config.json wordembedding_config.json *tokenizer_config.json"""),
)
# Servers import these by a flag, so no config names them.
_PLUGINS = _globs("*tool_parser*.py *tool*call_parser*.py *reasoning_parser*.py")
SETTINGS = (
    *_anywhere("config.json params.json modules.json config_sentence_transformers.json"),
    *_anywhere("special_tokens_map.json chat_template.json *_config.json"),
)
_DOCUMENT = re.compile(
    r"(?i:readme(\.source(-\d+)?|[._-]([a-z]{2}([_-][a-z]{2,4})?))?(\.(md|txt|rst))?"
    r"|([\w .-]*[ _-])?(licen[cs]es?|notices?|use[_-]policy|copying|copyright|eula)"
    r"([ _-][\w -]*(\.\d+)*)?(\.(md|txt|rst|html|pdf|docx))?"
    r"|licenses/[^/]+\.(md|txt))"
    r"|(LICEN[CS]E|COPYING)\.[A-Z]\w*"
)
# These two kinds are not even downloaded.
OTHER_WEIGHTS = _globs("""*.gguf *.ggml *.h5 *.keras *.mlmodel *.mlpackage/* *.msgpack *.nemo *.onnx
    *.onnx_data *.onnx.data *.ot *.tflite *.engine *.llamafile consolidated* coreml/* metal/* onnx/*
    openvino/* openvino_model* original/*""")
TRAINING_STATE = _anywhere("""optimizer*.pt optimizer*.bin optimizer*.safetensors optimizer.pt*
    optimizer_[0-9]*/* scheduler*.pt scheduler*.bin scaler.pt rng_state*.pth random_states_*.pkl
    *_optim_states.pt *_model_states.pt *.distcp *.ckpt trainer_state.json training_args.bin
    trainer_log.jsonl zero_to_fp32.py latest global_step*/* checkpoint-*/* checkpoints/* wandb/*
    mlruns/* lightning_logs/* tensorboard/* runs/* logs/* events.out.tfevents.* *.log nohup.out
    slurm-*.out""")
SECRETS = _anywhere("""*.env env.local *.pem *.key *.p12 *.pfx *.ppk *.kdbx *.tfstate id_rsa*
    id_dsa* id_ecdsa* id_ed25519* token token.txt token.json stored_tokens *[_-]token *[_-]token.txt
    *credential* *secret* *password* *api_key* *api-key* *apikey* *service?account*.json
    kubeconfig*""")
HIDDEN_FILES = _anywhere(".* __pycache__/*")
DATA = _globs("*.jsonl *.jsonl.* *.ndjson *.parquet *.arrow *.csv *.csv.* *.tsv *.tfrecord*")
TENSORS = _globs("*.safetensors *.bin *.pt *.pth *.npz *.pkl *.pdparams")
NEVER_READ = (*HIDDEN_FILES, *TRAINING_STATE, *OTHER_WEIGHTS)
_NAMES_A_VOCABULARY = re.compile(r"vocab|merges|tokenizer|spm|sp_model|bpe|chat_template")
_NAMES_DATA = re.compile(r"(^|[\W_])(train(ing)?|valid(ation)?|val|dev|eval|test|dataset)([\W_]|$)")


def is_document(name: str) -> bool:
    """Say whether a file is a model card, a licence or a legal notice."""
    is_key = is_kind(name, (*SECRETS, "*[ _-]key", "*[ _-]key[.s]*"))
    return _DOCUMENT.fullmatch(name) is not None and not is_key


def is_kind(name: str, patterns: Iterable[str]) -> bool:
    """Say whether a path matches any of the globs, in any case. A folder's ends in a slash."""
    return _compiled(tuple(patterns)).match(name) is not None


@cache
def _compiled(patterns: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(translate, patterns)), re.IGNORECASE)


class ModelReferences:
    """The files that loaders read from one model: by fixed names, or because the model names them.

    Args:
        read: Returns a file's content by its path in the model, or None if there is no such file.
        entries: Lists a folder, such as `""` or `"1_Pooling/"`. Folders' names end in a slash.
    """

    def __init__(self, read: Callable[[str], bytes | None], entries: Callable[[str], set[str]]):
        self._read = read
        self._code: set[str] = set()
        self._literals: set[str] = set()  # the strings in that code
        self._words = {"audio_tokenizer_name_or_path"}  # and all its names; transformers reads this
        top = entries("")
        configs = [self._json(name) for name in CONFIGS]
        modules = self._json("modules.json", list)
        named = [name for each in (*configs, *modules) for name in code_named_by(each)]
        plugins = [name for name in top if is_kind(name, _PLUGINS)]
        self._follow([*named, *plugins, "custom_generate/generate.py"])
        self._literals |= {name for config in configs for name in self._files_named_by(config)}
        # Each of these holds a part of the model, such as a second tokenizer or a pooling layer.
        self._parts = {
            *(f"{each.get('path')}/" for each in modules if isinstance(each, dict)),
            *(f"{name}/" for name in self._json("router_config.json").get("types") or ()),
            *(name for name in top if name.endswith("/") and is_kind(name, _PART_FOLDERS)),
            *(name for name in top if name.endswith("/") and name[:-1] in self._literals),
        }
        # Trainers write a `params.json` too. Only Mistral's, which describes the model, is read.
        params = self._json("params.json")
        self._has_foreign_params = bool(params) and not params.keys() & {"dim", "n_layers"}

    @property
    def needed_keys(self) -> frozenset[str]:
        """The keys of a config that the model's own code may read."""
        return frozenset(self._words | self._literals)

    def is_read(self, name: str) -> bool:
        """Say whether a loader reads the file at this path."""
        if name in self._code:
            return True
        if is_kind(name, NEVER_READ) or (name == "params.json" and self._has_foreign_params):
            return False
        if is_kind(name, SIDE_FILES if "/" not in name else _NESTED_SIDE_FILES):
            return True
        is_in_part = name.startswith(tuple(self._parts))
        if is_in_part and is_kind(posixpath.basename(name), _PART_FILES):
            return True
        is_named = name in self._literals or self._literals.issuperset(name.split("/"))
        is_private = is_kind(name, SECRETS) or _NAMES_DATA.search(name.lower())
        return is_named and "." in name and not is_private

    def may_read_from(self, folder: str) -> bool:
        """Say whether a folder may hold a file that is read. Others may be huge, so stay shut."""
        named = (*self._code, *self._literals, *self._parts, *_NESTED_SIDE_FILES, "licenses/")
        is_above = any(name.lower().startswith(folder.lower()) for name in named)
        return is_above or folder.startswith(tuple(self._parts))

    def _json(self, name: str, kind: type = dict) -> Any:
        with suppress(ValueError, RecursionError):  # whoever reads the file reports that
            if isinstance(value := json.loads(self._read(name) or b""), kind):
                return value
        return kind()

    def _follow(self, modules: list[str]) -> None:
        """Read these Python files and all that they import, and note their names and strings."""
        while modules:
            name = modules.pop()
            is_inside = not name.startswith(("/", "../"))
            if name in self._code or not is_inside or (code := self._read(name)) is None:
                continue
            self._code.add(name)
            for node in _nodes(code):
                modules += _imported(node, name)
                if isinstance(node, ast.Constant) and isinstance(node.value, str):
                    self._literals.add(node.value.removeprefix("./").lstrip("/"))
                elif isinstance(node, ast.Attribute):
                    self._words.add(node.attr)
                elif isinstance(node, ast.arg):
                    self._words.add(node.arg)

    def _files_named_by(self, config: dict[str, Any]) -> Iterator[str]:
        """Yield the values of a config that may name a file, except a trainer's data."""
        pending = list(config.items())
        while pending:
            key, value = pending.pop()
            if isinstance(value, dict):
                pending += value.items()
            elif isinstance(value, list):
                pending += [(key, each) for each in value]
            elif isinstance(value, str) and not _NAMES_DATA.search(key):
                is_used = key in self._words or key in self._literals
                if is_used or _NAMES_A_VOCABULARY.search(key):
                    yield value.removeprefix("./")


def code_named_by(config: Any) -> Iterator[str]:
    """Yield the Python files that a config, or an entry of `modules.json`, tells loaders to run."""
    if not isinstance(config, dict):
        return
    pending = [config.get(key) for key in ("auto_map", "custom_pipelines", "type")]
    while pending:
        # A tokenizer's entry is a slow and a fast class, and in old configs that is the whole map.
        if isinstance(entry := pending.pop(), dict | list):
            pending += entry.values() if isinstance(entry, dict) else entry
        # transformers itself fetches `repository--module.Class` from that other repository.
        elif isinstance(entry, str) and "." in entry and "--" not in entry:
            yield entry.rpartition(".")[0].replace(".", "/") + ".py"


def named_by_code(code: bytes, name: str) -> Iterator[str]:
    """Yield the relative imports of the module `name`, and its tokenizer's vocabulary files."""
    for node in _nodes(code):
        if isinstance(node, ast.ImportFrom) and node.level:
            yield from _imported(node, name)
        elif isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Dict):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if ast.unparse(target).lower() == "vocab_files_names":
                for value in node.value.values:
                    if isinstance(value, ast.Constant) and isinstance(value.value, str):
                        yield value.value.removeprefix("./")


def _nodes(code: bytes) -> Iterator[ast.AST]:
    """Yield the syntax that an import of this module would run."""
    with suppress(SyntaxError, ValueError, RecursionError):  # transformers reports it on import
        for statement in ast.parse(code).body:
            if not (isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)):
                yield from ast.walk(statement)


def _imported(node: ast.AST, importer: str) -> Iterator[str]:
    """Yield the files of the model that an import statement may mean."""
    if isinstance(node, ast.Import):
        start, modules = "", [alias.name for alias in node.names]
    elif isinstance(node, ast.ImportFrom):
        start = posixpath.join(importer, *[".."] * node.level) if node.level else ""
        modules = [f"{node.module or ''}.{alias.name}" for alias in node.names]
    else:
        return
    for module in modules:
        parts = module.strip(".*").split(".")
        for end in range(1, len(parts) + 1):
            path = posixpath.normpath(posixpath.join(start, *parts[:end]))
            yield from (f"{path}.py", f"{path}/__init__.py")
