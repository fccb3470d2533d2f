"""What became of each model type that was killed, resumed and compared with a straight run."""

_GPTQ_AND_AWQ = """
    afmoe bailing_hybrid cohere cohere_compass deepseek_vl ernie4_5 ernie4_5_vl_moe exaone4
    exaone4_5 gemma gemma2 gemma3 glm glm4 glm4v glm4v_moe glm4v_moe_text glm_ocr gpt_bigcode
    gpt_neo gptj granite granitemoe hunyuan_v1_dense hunyuan_vl internvl lfm2 lfm2_moe lfm2_vl llama
    llama4 llama4_text llava minimax_m2 ministral3 mistral mixtral mllama muse_glimmer olmo2 olmo3
    olmoe opt ovis2 phi qwen2 qwen2_5_vl qwen2_audio qwen2_moe qwen2_vl qwen3 qwen3_5 qwen3_5_moe
    qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next seed_oss smollm3 stablelm starcoder2
"""
_GPTQ_ONLY = """
    axk2 bloom codegen cohere2 cohere2_moe deepseek_ocr2 deepseek_v2 deepseek_v3 deepseek_v32
    deepseek_v4 dots1 falcon gemma3_text gemma3n_text gemma4 gemma4_text gemma4_unified
    gemma4_unified_text glm5_next glm_moe_dsa gpt_oss hrm_text hunyuan_v1_moe hy_v3 laguna
    longcat_flash minicpm3 minimax_m3_vl mpt phi3 phimoe qwen3_vl qwen3_vl_moe qwen4_exp
    qwen4_exp_text solar_open
"""

PASSED = {
    "gptq": frozenset((_GPTQ_AND_AWQ + _GPTQ_ONLY).split()),
    "awq": frozenset(_GPTQ_AND_AWQ.split()),
}
_CACHE = "its layers get a cache of keys and values, which GPTQModel cannot save"
FAILED = {
    ("apertus", "gptq"): "GPTQModel cannot offload it to disk, which its checkpoints need",
    ("diffusion_gemma", "gptq"): _CACHE,
    ("gpt2", "gptq"): "GPTQModel cannot restore its Conv1D modules",
    ("minicpmv4_6", "awq"): _CACHE,
    ("minicpmv4_6", "gptq"): _CACHE,
}
