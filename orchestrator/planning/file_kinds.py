"""The kinds of file in a model's folder, by name. Patterns are globs on the relative path."""

import re
from collections.abc import Iterable
from fnmatch import translate
from functools import cache

CARD = "README.md"
SOURCE_CARDS = "README.source*.md"
# Any of these can name the model's own code in an `auto_map`.
CONFIGS = """config.json tokenizer_config.json processor_config.json preprocessor_config.json
    video_preprocessor_config.json""".split()  # noqa: SIM905
# What transformers' tokenizers read, over all its families.
TOKENIZER_FILES = """tokenizer_config.json tokenizer.json special_tokens_map.json added_tokens.json
    chat_template.jinja vocab.json merges.txt vocab.txt tokenizer.model tiktoken.model tekken.json
    spiece.model sentencepiece.bpe.model sentencepiece.model spm.model spm_char.model source.spm
    target.spm target_vocab.json vocab-src.json vocab-tgt.json entity_vocab.json bpe.codes dict.txt
    word_shape.json word_pronunciation.json prophetnet.tokenizer normalizer.json emoji.json
    byte_maps.json""".split()  # noqa: SIM905
OTHER_SETTINGS = """generation_config.json chat_template.json audio_tokenizer_config.json
    adapter_config.json hf_quant_config.json quantize_config.json""".split()  # noqa: SIM905


def _here(patterns: str) -> tuple[str, ...]:
    return tuple(patterns.split())


def _anywhere(patterns: str) -> tuple[str, ...]:
    return tuple(start + each for each in patterns.split() for start in ("", "*/"))


ADAPTER = _here("adapter_config.json adapter_model.*")
PICKLED_WEIGHTS = _here("pytorch_model*.bin pytorch_model.bin.index.json")
# What transformers, vLLM, PEFT or sentence-transformers would read if they found it.
LOADED = (
    *CONFIGS,
    *TOKENIZER_FILES,
    *OTHER_SETTINGS,
    *ADAPTER,
    *PICKLED_WEIGHTS,
    *_here("""model.safetensors* params.json modules.json sentence_bert_config.json
        config_sentence_transformers.json additional_chat_templates/* *_tokenizer/* tokenizer.*
        *.tiktoken modeling_*.py configuration_*.py tokenization_*.py *processing_*.py"""),
)
# The next lists say what an export takes from its source, beside what the model itself names.
SIDE_FILES = (
    *CONFIGS,
    *TOKENIZER_FILES,
    *_here("""generation_config.json chat_template.json chat_template*.jinja
        audio_tokenizer_config.json tokenizer.model.v[0-9]* tokenizer.[0-9]*.json tokenizer.jsonl
        *.tiktoken tekken*.json params.json modules.json sentence_*_config.json router_config.json
        config_sentence_transformers.json spk_dict.pt sparse_linear.pt colbert_linear.pt
        alphabet.json adapter.*.bin speaker_embeddings_path.json"""),
)
NESTED_SIDE_FILES = _here("""additional_chat_templates/*.jinja custom_generate/requirements.txt
    speaker_embeddings/*.npy language_model/attrs.json language_model/unigrams.txt
    language_model/*.arpa language_model/*gram*.bin""")
# A processor's second tokenizer and the modules of sentence-transformers each have a folder.
PART_FOLDERS = _here("*_tokenizer/ [0-9]_pooling/ [0-9]_dense/ [0-9]_normalize/")
PART_FILES = (
    *SIDE_FILES,
    *PICKLED_WEIGHTS,
    *_here("""model.safetensors model-*.safetensors model.safetensors.index.json cnn_config.json
        lstm_config.json wordembedding_config.json *tokenizer_config.json"""),
)
# Servers import these by a flag, so no config names them.
PLUGINS = _here("*tool_parser*.py *tool*call_parser*.py *reasoning_parser*.py")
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
OTHER_WEIGHTS = _here("""*.gguf *.ggml *.h5 *.keras *.mlmodel *.mlpackage/* *.msgpack *.nemo *.onnx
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
HIDDEN = _anywhere(".* __pycache__/*")
DATA = _here("*.jsonl *.jsonl.* *.ndjson *.parquet *.arrow *.csv *.csv.* *.tsv *.tfrecord*")
TENSORS = _here("*.safetensors *.bin *.pt *.pth *.npz *.pkl *.pdparams")


def is_document(name: str) -> bool:
    """Whether it is a model card, a licence or a legal notice."""
    is_key = is_kind(name, (*SECRETS, "*[ _-]key", "*[ _-]key[.s]*"))
    return _DOCUMENT.fullmatch(name) is not None and not is_key


def is_kind(name: str, patterns: Iterable[str]) -> bool:
    """Whether a path matches any of the globs, in any case. A folder's path ends in a slash."""
    return _compiled(tuple(patterns)).match(name) is not None


@cache
def _compiled(patterns: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(translate, patterns)), re.IGNORECASE)
