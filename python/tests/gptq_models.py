"""Tiny random models of the types that GPTQModel and transformers both know."""

import dataclasses

import torch
import transformers
from gptqmodel.models.auto import MODEL_MAP
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import CONFIG_MAPPING

LAYERS, WIDTH, HEAD, WORDS = 4, 64, 32, 128
MOST_WEIGHTS = 20_000_000

# Each size, with the names that configs have for it.
SIZES = {
    LAYERS: "num_hidden_layers n_layer n_layers num_layers",
    WIDTH: """hidden_size n_embd d_model intermediate_size moe_intermediate_size n_inner ffn_dim
        shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp
        word_embed_proj_dim ffn_hidden_size expert_ffn_hidden_size out_hidden_size embed_dim
        dense_intermediate_size moe_shared_expert_intermediate_size mamba_d_ssm projection_dim""",
    HEAD: """head_dim global_head_dim q_lora_rank kv_lora_rank o_lora_rank v_head_dim index_head_dim
        linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input laurel_rank""",
    WORDS: "vocab_size vocab_size_per_layer_input",
    16: """qk_rope_head_dim qk_nope_head_dim rotary_dim sliding_window index_topk mamba_d_state
        ssm_state_size mamba_chunk_size chunk_size""",
    2: """num_attention_heads num_key_value_heads n_head n_heads num_heads index_n_heads
        linear_num_key_heads linear_num_value_heads num_experts_per_tok moe_topk moe_k
        top_k_experts encoder_attention_heads""",
    3: "num_experts num_local_experts n_routed_experts moe_num_experts",
    1: """n_group topk_group n_shared_experts first_k_dense_replace num_dense_layers depth
        encoder_layers mamba_n_groups n_groups bos_token_id eos_token_id""",
    0: "pad_token_id num_nextn_predict_layers",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}


def _rope(sections, **more):
    """How a model for images shares its rotary dimensions among time, height and width."""
    return {
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "mrope_section": sections,
            **more,
        }
    }


_GEMMA = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32}
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2, "block_multiple_of": 32}
_MIXED_MLPS = {"mlp_layer_types": ["dense", "sparse"] * 2}
_SHARED_INDEXERS = {"indexer_types": ["full", "shared"] * 2}

# What a config needs besides, by its own type. Where one layer can pass more than its output to a
# later one, such as keys and values or the tokens that an indexer chose, that is switched on.
SPECIAL = {
    "codegen": {"n_head": 4},
    "cohere2_moe": _MIXED_MLPS | {"num_shared_experts": 1, "prefix_dense_intermediate_size": WIDTH},
    "cohere_compass_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "rope_parameters": {
            kind: _rope([6, 6, 4])["rope_parameters"]
            for kind in ("sliding_attention", "full_attention")
        },
    },
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 2},
        "ffn_config": {"ffn_hidden_size": WIDTH, "moe_num_experts": 3, "moe_top_k": 2},
    },
    "deepseek_ocr2_text": _MIXED_MLPS,
    "deepseek_v4": {
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 8},
        "o_groups": 2,
    },
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [WIDTH, WIDTH]} | _rope([6, 6, 4]),
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 2 * WIDTH},
    "gemma3n_text": _GEMMA | {"activation_sparsity_pattern": [0.95, 0.0] * 2},
    "gemma4_text": _GEMMA,
    "gemma4_unified_text": _GEMMA,
    "glm4v_moe_text": _rope([2, 3, 3], partial_rotary_factor=0.5),
    "glm4v_text": _rope([4, 6, 6]),
    "glm5_next_text": {
        "qk_rope_head_dim": 0,
        "linear_head_dim": HEAD,
        "linear_num_heads": 2,
        "index_kpool": 4,
        "layer_types": [
            "indexed_attention",
            "indexed_attention",
            "linear_attention",
            "indexed_attention",
        ],
        "indexer_types": ["full", "shared", "full", "full"],
    },
    "glm_moe_dsa": _SHARED_INDEXERS,
    "glm_ocr_text": _rope([4, 6, 6]),
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 16},
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hrm_text": {"num_layers_per_stack": None, "num_hidden_layers": 2},
    "hunyuan_vl_text": _rope([4, 4, 4, 4]),
    "jamba": {
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "use_mamba_kernels": False,
        "mamba_dt_rank": HEAD,
    },
    "laguna": {
        "layer_types": ["full_attention", "sliding_attention"] * 2,
        "num_attention_heads_per_layer": [2, 4] * 2,
    },
    "lfm2": _CONVOLUTIONS,
    "lfm2_moe": {"layer_types": _CONVOLUTIONS["layer_types"]},
    "longcat_flash": {"head_dim": 16, "zero_expert_num": 1, "num_hidden_layers": 2 * LAYERS},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "nemotron_h": {"mamba_num_heads": 4, "mamba_head_dim": HEAD, "use_mamba_kernels": False},
    "qwen2_5_omni_text": _rope([4, 6, 6]),
    "qwen2_5_vl_text": _rope([4, 6, 6]),
    "qwen2_vl_text": _rope([4, 6, 6]),
    "qwen2_5_omni": {"enable_audio_output": False},
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": HEAD,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
        "hc_lowrank": HEAD,
    },
    "zamba": {
        "attention_hidden_size": 2 * WIDTH,
        "attention_head_dim": WIDTH,
        "mamba_dt_rank": HEAD,
        "use_mamba_kernels": False,
    },
    "zamba2": {"use_mamba_kernels": False},
}


def known_types():
    return sorted(name for name in MODEL_MAP if name in CONFIG_MAPPING)


def small_settings(kind):
    """The keywords that shrink a config class, and keep every kind of layer that it has."""
    fields = {field.name for field in dataclasses.fields(kind)}
    settings = {name: size for name, size in SIZE_OF.items() if name in fields}
    default = kind()
    for name in ("layer_types", "mlp_layer_types", "layers_block_type"):
        if name in fields and (kinds := list(dict.fromkeys(getattr(default, name) or ()))):
            settings[name] = (kinds * LAYERS)[:LAYERS]
    for name in kind.sub_configs:
        if (part := getattr(default, name, None)) is not None:
            settings[name] = small_settings(type(part)) | {"model_type": part.model_type}
    return settings | SPECIAL.get(kind.model_type, {})


def build(model_type, folder):
    """Saves a model and a tokenizer in `folder`."""
    kind, loader = CONFIG_MAPPING[model_type], MODEL_MAP[model_type].loader
    config = kind(**small_settings(kind))
    with torch.device("meta"):
        weights = loader.from_config(config).num_parameters()
    if weights > MOST_WEIGHTS:
        raise ValueError(f"it still has {weights} weights")
    torch.manual_seed(0)
    model = loader.from_config(config, dtype=torch.bfloat16)
    # A weight that starts as all zeros or ones would hide a layer's effect, or its own loss.
    with torch.no_grad():
        for weight in model.parameters():
            if weight.is_floating_point():
                weight.add_(torch.randn_like(weight), alpha=0.05)
    model.save_pretrained(folder)

    words = ["<pad>", "<end>", "<unk>", *(f"w{number}" for number in range(3, WORDS))]
    splitter = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    splitter.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="<pad>", eos_token="<end>", unk_token="<unk>"
    ).save_pretrained(folder)
    # The rows are text alone, so the tokenizer also serves as a multimodal model's processor.
    (folder / "processor_config.json").write_text('{"processor_class": "PreTrainedTokenizerFast"}')


def rows():
    """Four rows of different lengths, all longer than the sliding window."""
    generator = torch.Generator().manual_seed(0)
    drawn = (torch.randint(3, WORDS, (n,), generator=generator) for n in (40, 48, 44, 36))
    return [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in drawn]
