"""A script as auto-round's users write them, with points at which a test can kill it.

As a program it takes the case, the model's folder, the output folder and a point, and has no line
of stepkeep's.
"""

import functools
import gc
import importlib.util
import json
import os
import sys
import warnings
from pathlib import Path

import torch
import transformers
from auto_round import AutoRound, AutoScheme
from auto_round.algorithms.composer import AlgorithmComposer
from auto_round.compressors import utils
from auto_round.compressors.shard_writer import ShardWriter
from auto_round.utils.device_manager import CpuARDevice
from plugin_jobs import kill_at, reach, reach_on_call, texts


def tokens(rows, source):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    return [torch.tensor([tokenizer(row)["input_ids"]]) for row in rows]


def shuffling_loader(rows, source):
    return torch.utils.data.DataLoader(torch.cat(tokens(rows, source)), batch_size=2, shuffle=True)


def json_file(rows, source):
    (file := Path("rows.json").absolute()).write_text(json.dumps(rows))
    return str(file)


MIXED = {"model.layers.0.mlp.up_proj": {"bits": 8}, "k_proj": {"bits": 16}}
AS_Q4_K = {
    "data_type": "int_asym_dq",
    "bits": 4,
    "sym": False,
    "group_size": 32,
    "super_bits": 6,
    "super_group_size": 8,
}
RTN = {"iters": 0, "disable_opt_rtn": True, "disable_model_free": True}

# What each gives `AutoRound`. `source` names the model, `format` and `max_shard_size` go to the
# save, `rows` is applied to the texts, and `how` is another way to call it.
CASES = {
    "auto_round": {},
    "auto_round-asym": {"sym": False},
    "auto_gptq": {"format": "auto_gptq"},
    "auto_awq": {"format": "auto_awq", "sym": False},
    "llm_compressor": {"format": "llm_compressor"},
    "fake": {"format": "fake"},
    "two-formats": {"format": "auto_round,auto_gptq"},
    "small-shards": {"max_shard_size": "40KB"},
    "w2-alg-ext": {"scheme": "W2A16", "enable_alg_ext": True},
    "w3-per-channel": {"scheme": "W3A16", "group_size": -1},
    "w8": {"scheme": "W8A16"},
    "uneven-groups": {"group_size": 96, "format": "fake"},
    "int8": {"scheme": "INT8", "format": "llm_compressor"},
    "fp8-static": {"scheme": "FP8_STATIC", "format": "llm_compressor"},
    "fp8-block": {"scheme": "FP8_BLOCK", "format": "fp8"},
    "fp8-kv-cache": {"scheme": "FP8_STATIC", "static_kv_dtype": "fp8"},
    "mxfp4": {"scheme": "MXFP4"},
    "nvfp4": {"scheme": "NVFP4", "format": "llm_compressor"},
    "nvfp4-fake-lm-head": {"scheme": "NVFP4", "format": "fake", "quant_lm_head": True},
    "double-quantization": {**AS_Q4_K, "format": "fake", "source": "wide"},
    "gguf-q4_0": {"format": "gguf:q4_0", "source": "bpe"},
    "gguf-q4_k_m": {"format": "gguf:q4_k_m", "source": "bpe"},
    "gguf-rtn": {"format": "gguf:q4_k_m", "iters": 0, "source": "bpe"},
    "gguf-rtn-q8_0": {"format": "gguf:q8_0", "iters": 0, "source": "bpe"},
    "gguf-q2_k_s-alg-ext": {"format": "gguf:q2_k_s", "enable_alg_ext": True, "source": "bpe"},
    "lm-head": {"quant_lm_head": True, "rows": shuffling_loader},
    "mixed": {"layer_config": MIXED},
    "auto-scheme": {
        "scheme": AutoScheme(avg_bits=3.5, options=("W2A16", "W4A16"), nsamples=4, seqlen=32),
        "rows": json_file,
    },
    "best-iteration": {"not_use_best_mse": False, "iters": 12, "lr": 0.01},
    "float32": {"amp": False},
    "adam": {"enable_adam": True},
    "norms-and-biases": {"enable_norm_bias_tuning": True, "source": "biased"},
    "no-quantized-input": {"enable_quanted_input": False, "low_gpu_mem_usage": True},
    "accumulation-lfq": {"gradient_accumulate_steps": 2, "enable_lfq": True},
    "awq": {"alg_configs": ["awq", "signround"], "n_grid": 3},
    "opt-rtn": {"iters": 0},
    "rtn": RTN,
    "json-file": {"rows": json_file},
    "model-object": {"how": "object", "rows": tokens},
    "quantize-then-save": {"how": "apart"},
    "disk-stream": {"how": "stream"},
    "gemma-tied": {"source": "gemma"},
    "gemma-vision": {"source": "vision", "rows": json_file},
    "fp8-source": {"source": "fp8"},
    "two-groups": {"to_quant_block_names": "model.layers.[01],model.layers.[23]", "source": "deep"},
    "gpt2": {"source": "gpt2"},
    "moe": {"source": "moe"},
    "moe-nvfp4": {"source": "moe", "scheme": "NVFP4", "format": "llm_compressor"},
    "moe-fake": {"source": "moe", "format": "fake"},
}


def source_of(case):
    return CASES[case].get("source", "llama")


def quantize(case, source, out, *, rows_seed=0, edit=None, **changes):
    """`rows_seed=None` is a script that seeds nothing. `edit` changes the model after loading."""
    keywords = {"iters": 3, "nsamples": 8, "seqlen": 32, "batch_size": 2, "device_map": "cpu"}
    # The best of so few iterations is often the first, which depends on no data and no draw.
    keywords |= {"not_use_best_mse": True, "enable_torch_compile": False} | CASES[case] | changes
    keywords.pop("source", None)
    saving = {name: keywords.pop(name) for name in ("format", "max_shard_size") if name in keywords}
    how, model = keywords.pop("how", None), str(source)
    if how == "object":
        model = transformers.AutoModelForCausalLM.from_pretrained(source)
        keywords["tokenizer"] = transformers.AutoTokenizer.from_pretrained(source)
    elif how == "stream":
        os.environ["AR_DISK_STREAM_MODEL"] = "1"
    rows = keywords.pop("rows", lambda rows, _: rows)(texts(12, seed=rows_seed), source)
    compressor = AutoRound(model, dataset=rows, **keywords)
    if edit is not None:
        edit(compressor)
    if how == "apart":
        compressor.quantize()
        compressor.save_quantized(str(out), **saving)
    else:
        compressor.quantize_and_save(str(out), **saving)


@functools.cache
def prepare():
    """Adds the points `batch`, `layer`, `restore`, `pack`, `shard` and `save`."""

    def reach_on_return(owner, name, point):
        original = getattr(owner, name)

        @functools.wraps(original)
        def reaching(*arguments, **keywords):
            result = original(*arguments, **keywords)
            reach(point)
            return result

        setattr(owner, name, reaching)

    # The layer's weights are changed, and it is not yet committed.
    reach_on_return(AlgorithmComposer, "compress_block", "layer")
    reach_on_return(AlgorithmComposer, "compress_layer_outside_block", "layer")
    reach_on_return(
        importlib.import_module("stepkeep.autoround._tuned").Modules, "restore", "restore"
    )
    reach_on_call(utils.IndexSampler, "next_batch", "batch")
    reach_on_call(utils, "immediate_pack", "pack")
    reach_on_return(ShardWriter, "_flush_shard", "shard")
    # The weights are written, or about to be, and the other files are not.
    reach_on_call(transformers.GenerationConfig, "save_pretrained", "save")
    if importlib.util.find_spec("gguf"):
        reach_on_call(importlib.import_module("gguf").GGUFWriter, "write_tensors_to_file", "save")
    torch.set_num_threads(1)
    # As on a GPU, whichever CPU runs the tests.
    CpuARDevice.supports_bf16 = lambda _: True
    # auto-round collects garbage many times for each layer, which would take most of the time.
    gc.freeze()


def attempt(root, case, source, out, *, install=None, **keywords):
    """With no `root`, this is stock auto-round."""
    import stepkeep

    prepare()
    warnings.simplefilter("error", stepkeep.RunWarning)
    # auto-round keeps scratch files in the current folder.
    os.chdir(Path(out).parent)
    os.environ["HF_HUB_OFFLINE"] = "1"
    if root is not None:
        stepkeep.autoround.install(root, **{"background": False} | (install or {}))
    quantize(case, source, out, **keywords)


if __name__ == "__main__":
    prepare()
    kill_at(sys.argv[4] if sys.argv[4:] else None)
    quantize(*sys.argv[1:4])
