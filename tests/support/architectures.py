"""A tiny model with random weights for any of transformers' architectures, made by shrinking its default."""

import re

import torch
import transformers
from transformers import AutoConfig

from tests.support.tiny_models import make_tokenizer

_LAYERS = 4
_SIZES = {
    336: "vocab_size vocab_size_per_layer_input",
    256: "max_position_embeddings n_positions max_seq_len",
    64: "intermediate_size ffn_dim ffn_hidden_size n_inner intermediate_size_mlp dense_intermediate_size dff "
    "mamba_d_ssm decoder_ffn_dim",
    32: "hidden_size n_embd d_model embed_dim word_embed_proj_dim out_hidden_size lru_width attention_hidden_size",
    16: "head_dim d_head moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size q_lora_rank "
    "kv_lora_rank v_head_dim mamba_d_head mamba_head_dim mamba_chunk_size chunk_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size global_head_dim index_head_dim swa_head_dim qk_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size linear_key_head_dim "
    "linear_value_head_dim hidden_size_per_layer_input laurel_rank linear_head_dim",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads",
    _LAYERS: "num_hidden_layers n_layer n_layers num_layers depth decoder_layers",
    2: "num_attention_heads n_head n_heads num_heads num_key_value_heads num_experts_per_tok moe_k moe_topk "
    "top_k_experts linear_num_key_heads linear_num_value_heads attention_heads decoder_attention_heads "
    "linear_num_heads index_n_heads",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers",
    0: "num_kv_shared_layers num_nextn_predict_layers",
}
_SMALL = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_TOKENS = {"bos_token_id": 1, "eos_token_id": 0, "pad_token_id": 0}

_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16}
_LATENT = {"head_dim": 8}
_MIXED = {"layer_types": ["conv", "full_attention"] * 2}
_SECTIONS = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]}
_GEMMA4 = {"per_layer_config": {"3": {"head_dim": 32}}}
# What the table above leaves inconsistent, or without the layers that the published models have.
_CHANGES = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "cohere": {"logit_scale": 0.5},
    "cohere2": {"logit_scale": 0.5},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 32}},
    "deepseek_v3": _LATENT,
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4}},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "falcon_h1": _MAMBA,
    "gemma4": {"text_config": _GEMMA4},
    "gemma4_text": _GEMMA4,
    "glm4v": {"text_config": {"rope_parameters": _SECTIONS}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "attention_layers": ["global", "local"] * 2},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    "hunyuan_v1_moe": {"num_experts": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": _MIXED,
    "lfm2_moe": _MIXED,
    "longcat_flash": _LATENT | {"zero_expert_num": 2, "num_layers": 2},
    "mamba2": {"num_heads": 4},
    "mllama": {"text_config": {"cross_attention_layers": [1]}},
    "modernbert-decoder": {"initializer_range": 0.2},
    "qwen2_5_vl": {"text_config": {"rope_parameters": _SECTIONS}},
    "qwen2_vl": {"text_config": {"rope_parameters": _SECTIONS}},
}


def _shrunk(config, changes):
    values = config.to_dict()
    layers = getattr(config, "num_hidden_layers", None)
    for key, value in values.items():
        if key in config.sub_configs and value:
            values[key] = _shrunk(getattr(config, key), changes.get(key, {}))
        elif key in _SMALL and (isinstance(value, int) or (value is None and re.search("expert|head", key))):
            values[key] = _SMALL[key]
        elif key in _SMALL and isinstance(value, list):
            values[key] = [_SMALL[key]] * min(len(value), _LAYERS)
        elif isinstance(value, list) and len(value) == layers and "num_hidden_layers" in values:
            kinds = [kind for at, kind in enumerate(value) if kind not in value[:at]]
            values[key] = ([kinds[0]] * _LAYERS + kinds[1:])[-_LAYERS:]  # a layer of each kind
        elif key in _TOKENS:
            values[key] = _TOKENS[key]
        elif ("dropout" in key or key.endswith("pdrop")) and isinstance(value, float):
            values[key] = 0.0
    return values | {key: value for key, value in changes.items() if key not in config.sub_configs}


def config_of(kind, **changes):
    values = _shrunk(AutoConfig.for_model(kind), _CHANGES.get(kind, {}) | changes)
    return AutoConfig.for_model(**values | {"model_type": kind})


def make(folder, kind, **changes):
    """Write the model, on the class that it would be published on, and a tokenizer."""
    config = config_of(kind, **changes)
    is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        size = auto.from_config(config).num_parameters()
    assert size < 2e7, f"{kind} keeps a default size, and would have {size:,} parameters"
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = auto.from_config(config)
        for weight in model.parameters():
            if not weight.any():  # a gate that starts at zero would cut off the layers behind it
                torch.nn.init.normal_(weight, std=0.02)
    model.save_pretrained(folder)
    make_tokenizer(folder)
    return folder
