"""DeepSeek-V3, DeepSeek-V4 and Kimi-K2, tiny and random, in the form in which they are published.

The tensors are written by name, with no help from transformers, which has other names for some.
"""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

_HIDDEN = 256
_VOCABULARY = 512
_EXPERTS = 8
_WIDTH = 256  # of an expert
_STD = 0.04
_FP8 = {
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "quant_method": "fp8",
    "weight_block_size": [128, 128],
}
_COMMON = {
    "attention_bias": False,
    "attention_dropout": 0.0,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "hidden_act": "silu",
    "hidden_size": _HIDDEN,
    "initializer_range": 0.02,
    "moe_intermediate_size": _WIDTH,
    "n_routed_experts": _EXPERTS,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_attention_heads": 4,
    "num_experts_per_tok": 2,
    "num_nextn_predict_layers": 1,
    "q_lora_rank": 256,
    "qk_rope_head_dim": 64,
    "quantization_config": _FP8,
    "rms_norm_eps": 1e-06,
    "rope_theta": 10000,
    "tie_word_embeddings": False,
    "topk_method": "noaux_tc",
    "torch_dtype": "bfloat16",
    "use_cache": True,
    "vocab_size": _VOCABULARY,
}
_YARN = {"beta_fast": 32, "beta_slow": 1, "original_max_position_embeddings": 4096, "type": "yarn"}
_V3: dict[str, Any] = _COMMON | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "auto_map": {
        "AutoConfig": "configuration_deepseek.DeepseekV3Config",
        "AutoModel": "modeling_deepseek.DeepseekV3Model",
        "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
    },
    "ep_size": 1,
    "first_k_dense_replace": 1,
    "intermediate_size": 512,
    "kv_lora_rank": 512,
    "max_position_embeddings": 163840,
    "model_type": "deepseek_v3",
    "moe_layer_freq": 1,
    "n_group": 2,
    "num_hidden_layers": 2,
    "num_key_value_heads": 4,
    "qk_nope_head_dim": 128,
    "rope_scaling": _YARN | {"factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0},
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "topk_group": 1,
    "transformers_version": "4.33.1",
    "v_head_dim": 128,
}
_K2: dict[str, Any] = _V3 | {
    "aux_loss_alpha": 0.001,
    "max_position_embeddings": 131072,
    "model_type": "kimi_k2",
    "n_group": 1,
    "num_nextn_predict_layers": 0,
    "pretraining_tp": 1,
    "rope_scaling": _V3["rope_scaling"] | {"factor": 32.0, "beta_fast": 1.0, "beta_slow": 1.0},
    "rope_theta": 50000.0,
    "routed_scaling_factor": 2.827,
    "seq_aux": True,
    "transformers_version": "4.48.3",
}
_V4: dict[str, Any] = _COMMON | {
    "architectures": ["DeepseekV4ForCausalLM"],
    "compress_ratios": [0, 4, 128, 0],  # the last is that of the multi-token prediction
    "compress_rope_theta": 160000,
    "expert_dtype": "fp4",
    "hc_eps": 1e-06,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "head_dim": 512,
    "index_head_dim": 128,
    "index_n_heads": 64,
    "index_topk": 512,
    "max_position_embeddings": 1048576,
    "model_type": "deepseek_v4",
    "num_hash_layers": 1,
    "num_hidden_layers": 3,
    "num_key_value_heads": 1,
    "o_groups": 2,
    "o_lora_rank": 128,
    "q_lora_rank": 128,
    "quantization_config": _FP8 | {"scale_fmt": "ue8m0"},
    "rope_scaling": _YARN | {"factor": 16, "original_max_position_embeddings": 65536},
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
    "sliding_window": 128,
    "swiglu_limit": 10.0,
    "transformers_version": "4.57.1",
}
# Like the published files, the config's class still imports, and the model's does not.
_BUNDLED = {
    "configuration_deepseek.py": "import transformers\n\n\n"
    "class DeepseekV3Config(transformers.DeepseekV3Config):\n    pass\n",
    "modeling_deepseek.py": "from transformers.utils.import_utils import is_torch_fx_available\n",
}


def deepseek_v3(folder: Path) -> Path:
    """FP8 blocks with float32 scales, and the multi-token prediction as one more layer."""
    return _v3_tensors(_V3).save(folder, _V3, _BUNDLED)


def kimi_k2(folder: Path) -> Path:
    """DeepSeek-V3's tensors under a model type that transformers does not know."""
    tensors = _v3_tensors(_K2)
    for layer in range(_K2["num_hidden_layers"]):
        frequencies = _K2["rope_theta"] ** -torch.arange(0, 1, 2 / _K2["qk_rope_head_dim"])
        tensors[f"model.layers.{layer}.self_attn.rotary_emb.inv_freq"] = frequencies.bfloat16()
    return tensors.save(folder, _K2, _BUNDLED)


def deepseek_v4(folder: Path) -> Path:
    """FP8 blocks and FP4 experts, both with E8M0 scales, and a layer of each kind of attention."""
    tensors = _Tensors()
    tensors.dense("embed.weight", _VOCABULARY, _HIDDEN)
    tensors.dense("head.weight", _VOCABULARY, _HIDDEN)
    for layer, ratio in enumerate(_V4["compress_ratios"][:-1]):
        _v4_layer(tensors, f"layers.{layer}", ratio, hashed=layer < _V4["num_hash_layers"])
    _v4_layer(tensors, "mtp.0", 0, hashed=False)
    for name in ("e", "h"):
        tensors.fp8_e8m0(f"mtp.0.{name}_proj", _HIDDEN, _HIDDEN)
        tensors.norm(f"mtp.0.{name}norm", _HIDDEN)
    for start in ("", "mtp.0."):
        tensors.norm(f"{start}norm", _HIDDEN)
        _hyper_connection(tensors, f"{start}hc_head", _V4["hc_mult"], 1)
    return tensors.save(folder, _V4, {})


class _Tensors(dict[str, Tensor]):
    def __init__(self) -> None:
        self.generator = torch.Generator().manual_seed(0)

    def random(self, *shape: int) -> Tensor:
        return _STD * torch.randn(shape, generator=self.generator)

    def dense(self, name: str, *shape: int) -> None:
        self[name] = self.random(*shape).bfloat16()

    def norm(self, stem: str, width: int) -> None:
        self[f"{stem}.weight"] = (1 + self.random(width)).bfloat16()

    def fp8(self, stem: str, rows: int, columns: int) -> None:
        self[f"{stem}.weight"], self[f"{stem}.weight_scale_inv"] = self._blocks(
            rows, columns, False
        )

    def fp8_e8m0(self, stem: str, rows: int, columns: int) -> None:
        self[f"{stem}.weight"], scale = self._blocks(rows, columns, True)
        self[f"{stem}.scale"] = scale.to(torch.float8_e8m0fnu)

    def fp4(self, stem: str, rows: int, columns: int) -> None:
        pairs = torch.randint(-128, 128, (rows, columns // 2), generator=self.generator)
        exponents = torch.randint(119, 122, (rows, columns // 32), generator=self.generator)
        self[f"{stem}.weight"] = pairs.to(torch.int8)
        self[f"{stem}.scale"] = exponents.to(torch.uint8).view(torch.float8_e8m0fnu)

    def save(self, folder: Path, config: dict[str, Any], code: dict[str, str]) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        shard = "model-00001-of-00001.safetensors"
        save_file(dict(self), folder / shard, {"format": "pt"})
        size = sum(tensor.nbytes for tensor in self.values())
        index = {"metadata": {"total_size": size}, "weight_map": dict.fromkeys(self, shard)}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True))
        for name, text in code.items():
            (folder / name).write_text(text)
        return folder

    def _blocks(self, rows: int, columns: int, powers_of_two: bool) -> tuple[Tensor, Tensor]:
        blocks = self.random(-(-rows // 128), 128, columns // 128, 128)
        scale = blocks.abs().amax((1, 3), keepdim=True) / 448
        if powers_of_two:
            scale = scale.log2().ceil().exp2()
        codes = (blocks / scale).view(-1, columns)[:rows].to(torch.float8_e4m3fn)
        return codes, scale[:, 0, :, 0].contiguous()


def _v3_tensors(config: dict[str, Any]) -> _Tensors:
    tensors = _Tensors()
    tensors.dense("model.embed_tokens.weight", _VOCABULARY, _HIDDEN)
    tensors.dense("lm_head.weight", _VOCABULARY, _HIDDEN)
    tensors.norm("model.norm", _HIDDEN)
    depth = config["num_hidden_layers"]
    for layer in range(depth + config["num_nextn_predict_layers"]):
        stem = f"model.layers.{layer}"
        _v3_layer(tensors, stem, config, dense=layer < config["first_k_dense_replace"])
        if layer >= depth:
            tensors[f"{stem}.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
            tensors[f"{stem}.shared_head.head.weight"] = tensors["lm_head.weight"].clone()
            tensors.dense(f"{stem}.eh_proj.weight", _HIDDEN, 2 * _HIDDEN)
            for name in ("enorm", "hnorm", "shared_head.norm"):
                tensors.norm(f"{stem}.{name}", _HIDDEN)
    return tensors


def _v3_layer(tensors: _Tensors, stem: str, config: dict[str, Any], dense: bool) -> None:
    heads = config["num_attention_heads"]
    query = config["q_lora_rank"]
    latent = config["kv_lora_rank"]
    rotary = config["qk_rope_head_dim"]
    plain = config["qk_nope_head_dim"]
    value = config["v_head_dim"]
    tensors.norm(f"{stem}.input_layernorm", _HIDDEN)
    tensors.norm(f"{stem}.post_attention_layernorm", _HIDDEN)
    tensors.norm(f"{stem}.self_attn.q_a_layernorm", query)
    tensors.norm(f"{stem}.self_attn.kv_a_layernorm", latent)
    tensors.fp8(f"{stem}.self_attn.q_a_proj", query, _HIDDEN)
    tensors.fp8(f"{stem}.self_attn.q_b_proj", heads * (plain + rotary), query)
    tensors.fp8(f"{stem}.self_attn.kv_a_proj_with_mqa", latent + rotary, _HIDDEN)
    tensors.fp8(f"{stem}.self_attn.kv_b_proj", heads * (plain + value), latent)
    tensors.fp8(f"{stem}.self_attn.o_proj", _HIDDEN, heads * value)
    mlps = {"mlp": config["intermediate_size"]}
    if not dense:
        names = ["mlp.shared_experts", *(f"mlp.experts.{at}" for at in range(_EXPERTS))]
        mlps = dict.fromkeys(names, _WIDTH)
        tensors.dense(f"{stem}.mlp.gate.weight", _EXPERTS, _HIDDEN)
        tensors[f"{stem}.mlp.gate.e_score_correction_bias"] = 3 + tensors.random(_EXPERTS)
    for name, width in mlps.items():
        tensors.fp8(f"{stem}.{name}.gate_proj", width, _HIDDEN)
        tensors.fp8(f"{stem}.{name}.up_proj", width, _HIDDEN)
        tensors.fp8(f"{stem}.{name}.down_proj", _HIDDEN, width)


def _v4_layer(tensors: _Tensors, stem: str, ratio: int, hashed: bool) -> None:
    _v4_attention(tensors, f"{stem}.attn", ratio)
    for part in ("attn", "ffn"):
        tensors.norm(f"{stem}.{part}_norm", _HIDDEN)
        _hyper_connection(tensors, f"{stem}.hc_{part}", (2 + _V4["hc_mult"]) * _V4["hc_mult"], 3)
    tensors.dense(f"{stem}.ffn.gate.weight", _EXPERTS, _HIDDEN)
    if hashed:
        chosen = tensors.random(_VOCABULARY, _EXPERTS).topk(_V4["num_experts_per_tok"])
        tensors[f"{stem}.ffn.gate.tid2eid"] = chosen.indices
    else:
        tensors[f"{stem}.ffn.gate.bias"] = tensors.random(_EXPERTS)
    shapes = {"w1": (_WIDTH, _HIDDEN), "w2": (_HIDDEN, _WIDTH), "w3": (_WIDTH, _HIDDEN)}
    for name, shape in shapes.items():
        tensors.fp8_e8m0(f"{stem}.ffn.shared_experts.{name}", *shape)
        for expert in range(_EXPERTS):
            tensors.fp4(f"{stem}.ffn.experts.{expert}.{name}", *shape)


def _v4_attention(tensors: _Tensors, stem: str, ratio: int) -> None:
    heads = _V4["num_attention_heads"]
    head = _V4["head_dim"]
    query = _V4["q_lora_rank"]
    grouped = _V4["o_groups"] * _V4["o_lora_rank"]
    tensors.fp8_e8m0(f"{stem}.wq_a", query, _HIDDEN)
    tensors.fp8_e8m0(f"{stem}.wq_b", heads * head, query)
    tensors.fp8_e8m0(f"{stem}.wkv", head, _HIDDEN)
    tensors.fp8_e8m0(f"{stem}.wo_a", grouped, heads * head // _V4["o_groups"])
    tensors.fp8_e8m0(f"{stem}.wo_b", _HIDDEN, grouped)
    tensors.norm(f"{stem}.q_norm", query)
    tensors.norm(f"{stem}.kv_norm", head)
    tensors[f"{stem}.attn_sink"] = tensors.random(heads)
    if ratio:
        _compressor(tensors, f"{stem}.compressor", ratio, head)
    if ratio == 4:
        _compressor(tensors, f"{stem}.indexer.compressor", ratio, _V4["index_head_dim"])
        rows = _V4["index_n_heads"] * _V4["index_head_dim"]
        tensors.fp8_e8m0(f"{stem}.indexer.wq_b", rows, query)
        tensors.dense(f"{stem}.indexer.weights_proj.weight", _V4["index_n_heads"], _HIDDEN)


def _compressor(tensors: _Tensors, stem: str, ratio: int, head: int) -> None:
    rows = 2 * head if ratio == 4 else head  # windows of four overlap
    tensors.dense(f"{stem}.wkv.weight", rows, _HIDDEN)
    tensors.dense(f"{stem}.wgate.weight", rows, _HIDDEN)
    tensors.norm(f"{stem}.norm", head)
    tensors[f"{stem}.ape"] = tensors.random(ratio, rows)


def _hyper_connection(tensors: _Tensors, stem: str, rows: int, scales: int) -> None:
    tensors[f"{stem}_fn"] = tensors.random(rows, _V4["hc_mult"] * _HIDDEN)
    tensors[f"{stem}_base"] = tensors.random(rows)
    tensors[f"{stem}_scale"] = 1 + tensors.random(scales)
