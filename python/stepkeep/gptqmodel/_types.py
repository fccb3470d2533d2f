"""What became of each model type that was killed, resumed and compared with a straight run."""

_GPTQ_AND_AWQ = """
    afmoe axk2 bailing_hybrid bloom codegen cohere cohere2 cohere2_moe cohere_compass deepseek_ocr2
    deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 deepseek_vl dots1 ernie4_5 ernie4_5_vl_moe
    exaone4 exaone4_5 falcon gemma gemma2 gemma3 gemma3_text gemma3n_text gemma4 gemma4_text
    gemma4_unified gemma4_unified_text glm glm4 glm4v glm4v_moe glm4v_moe_text glm5_next glm_moe_dsa
    glm_ocr glmasr gpt2 gpt_bigcode gpt_neo gpt_neox gpt_oss gptj granite granitemoe
    granitemoehybrid hrm_text hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl hy_v3 inkling_mm_model
    internvl jamba kimi_k25 laguna lfm2 lfm2_moe lfm2_vl llama llama4 llama4_text llava
    longcat_flash minicpm3 minicpmv4_6 minimax minimax_m2 minimax_m3_vl ministral3 mistral mistral3
    mixtral mllama mllama_text_model mpt muse_glimmer nemotron_h olmo2 olmo3 olmoe opt ovis2 phi
    phi3 phimoe qwen2 qwen2_5_omni qwen2_5_vl qwen2_5_vl_text qwen2_audio qwen2_moe qwen2_vl
    qwen2_vl_text qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next
    qwen3_omni_moe qwen3_vl qwen3_vl_moe qwen4_exp qwen4_exp_text seed_oss smollm3 smolvlm
    solar_open stablelm starcoder2 voxtral zamba zamba2
"""
_GPTQ_ONLY = """

"""

PASSED = {
    "gptq": frozenset((_GPTQ_AND_AWQ + _GPTQ_ONLY).split()),
    "awq": frozenset(_GPTQ_AND_AWQ.split()),
}
FAILED = {
    ("apertus", "gptq"): "GPTQModel cannot offload it to disk, which its checkpoints need",
    ("apertus", "awq"): "GPTQModel cannot offload it to disk, which its checkpoints need",
    ("diffusion_gemma", "gptq"): "its layers share a cache that GPTQModel cannot save",
    ("diffusion_gemma", "awq"): "its layers share a cache that GPTQModel cannot save",
}
