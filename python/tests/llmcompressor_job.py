"""A script as llm-compressor's users write them, with points at which a test can kill it.

As a program it takes the case, the model's folder, the output folder and a point, and has no line
of stepkeep's.
"""

import copy
import functools
import os
import random
import sys
import tempfile
import warnings

import datasets
import llmcompressor
import torch
import torch.distributed as dist
import transformers
from compressed_tensors.offload import load_offloaded_model
from compressed_tensors.offload.cache import CPUCache
from compressed_tensors.quantization import QuantizationArgs
from llmcompressor.modifiers import Modifier
from llmcompressor.modifiers.autoround import AutoRoundModifier
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.logarithmic_equalization import LogarithmicEqualizationModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform import AWQModifier, QuIPModifier, SmoothQuantModifier
from llmcompressor.transformers.compression import compressed_tensors_utils
from plugin_jobs import kill_at, reach, reach_on_call, texts

LINEAR = {"targets": "Linear", "ignore": ["lm_head", "re:.*mlp.gate$"]}


def gptq(scheme="W4A16", **fields):
    return GPTQModifier(scheme=scheme, **LINEAR | fields)


def rounding(scheme, **fields):
    return QuantizationModifier(scheme=scheme, **LINEAR | fields)


def awq():
    return [AWQModifier(n_grid=4), rounding("W4A16_ASYM")]


def smooth_gptq():
    return [SmoothQuantModifier(smoothing_strength=0.8), gptq("W8A8")]


def autoround(scheme="W4A16", **fields):
    return AutoRoundModifier(
        scheme=scheme, iters=3, batch_size=4, enable_torch_compile=False, **LINEAR | fields
    )


def masked(rows):
    return rows.map(lambda row: {"loss_mask": [token % 2 for token in row["input_ids"]]})


def uneven(rows):
    return rows.map(lambda row, i: {k: v[i:] for k, v in row.items()}, with_indices=True)


def own_loader(rows):
    return torch.utils.data.DataLoader(
        rows.with_format("torch"), batch_size=2, shuffle=True, generator=torch.Generator()
    )


class Crops(torch.utils.data.Dataset):
    """Each reading gives other rows."""

    def __init__(self, rows, seed):
        self.rows, self.random = rows["input_ids"], random.Random(seed)

    def __len__(self):
        return 6

    def __getitem__(self, row):
        return {"input_ids": torch.tensor(self.rows[row][self.random.randrange(9) :][:20])}


def crops(rows, seed=0):
    return torch.utils.data.DataLoader(Crops(rows, seed), shuffle=True)


def onload_copies(_=None):
    """As on a GPU. On the CPU a layer would work in the offloaded memory, which ranks share."""
    onload = CPUCache.onload
    CPUCache.onload = lambda cache, held: (
        None if held is None else copy.deepcopy(onload(cache, held))
    )


YAML = """
stage_stage:
  quant_modifiers:
    SmoothQuantModifier: {smoothing_strength: 0.7}
    GPTQModifier: {targets: [Linear], scheme: W8A8, ignore: [lm_head]}
"""
FP8_CACHE = QuantizationArgs(num_bits=8, type="float", strategy="tensor")

# What each gives `oneshot`. `source` names the model, `disk` offloads it, `edit` is applied to it
# after loading, and `rows` to the data set.
CASES = {
    "gptq": lambda: {"recipe": gptq()},
    "awq": lambda: {"recipe": awq()},
    "smoothquant-gptq": lambda: {"recipe": smooth_gptq()},
    "fp8-static": lambda: {"recipe": rounding("FP8")},
    "fp8-dynamic": lambda: {"recipe": rounding("FP8_DYNAMIC"), "rows": lambda rows: None},
    "fp8-kv-cache": lambda: {"recipe": rounding("FP8", kv_cache_scheme=FP8_CACHE)},
    "nvfp4": lambda: {"recipe": rounding("NVFP4")},
    "nvfp4-gptq": lambda: {"recipe": gptq("NVFP4")},
    "nvfp4-gptq-by-linear": lambda: {"recipe": gptq("NVFP4"), "sequential_targets": ["Linear"]},
    "imatrix": lambda: {"recipe": rounding("W4A16", weight_observer="imatrix_mse")},
    "autoround": lambda: {"recipe": autoround()},
    "autoround-nvfp4": lambda: {"recipe": autoround("NVFP4")},
    "autoround-skipping": lambda: {
        "recipe": autoround(bypass_divisibility_checks=True),
        "source": "odd",
    },
    "awq-gptq": lambda: {"recipe": [AWQModifier(n_grid=4), gptq()]},
    "awq-loss-mask": lambda: {"recipe": awq(), "rows": masked, "use_loss_mask": True},
    "rounding-then-gptq": lambda: {
        "recipe": [
            rounding("FP8_DYNAMIC", targets="re:.*mlp.*proj$"),
            gptq(targets="re:.*self_attn.*proj$"),
        ]
    },
    "gptq-then-rounding": lambda: {
        "recipe": [
            gptq(targets="re:.*self_attn.*proj$"),
            rounding("FP8_DYNAMIC", targets="re:.*mlp.*proj$"),
        ]
    },
    "smoothquant-by-linear": lambda: {"recipe": smooth_gptq(), "sequential_targets": ["Linear"]},
    "log-equalization": lambda: {"recipe": [LogarithmicEqualizationModifier(), gptq("W8A8")]},
    "padded-batches": lambda: {
        "recipe": smooth_gptq(),
        "rows": uneven,
        "batch_size": 2,
        "data_collator": "padding",
        "dataloader_num_workers": 1,
    },
    "yaml": lambda: {"recipe": YAML},
    "one-pass": lambda: {"recipe": smooth_gptq(), "pipeline": "sequential"},
    "no-propagation": lambda: {
        "recipe": gptq(),
        "propagate_error": False,
        "log_sequential_error": True,
    },
    "own-loader": lambda: {"recipe": smooth_gptq(), "rows": own_loader},
    "crops": lambda: {"recipe": smooth_gptq(), "rows": crops},
    "pinned": lambda: {"recipe": rounding("FP8"), "stage_weights_in_pinned_memory": True},
    "tied-lm-head": lambda: {
        "recipe": [SmoothQuantModifier(), rounding("W8A16", ignore=[])],
        "source": "gemma",
    },
    "gemma-awq": lambda: {"recipe": awq(), "source": "gemma"},
    "moe-gptq": lambda: {"recipe": gptq(), "source": "moe"},
    "moe-awq": lambda: {"recipe": awq(), "source": "moe"},
    "moe-nvfp4": lambda: {"recipe": rounding("NVFP4"), "source": "moe"},
    "moe-layerwise": lambda: {"recipe": gptq(), "source": "moe", "layerwise_compression": True},
    "disk-moe": lambda: {"recipe": gptq(), "disk": True, "source": "moe"},
    "disk-gptq": lambda: {"recipe": smooth_gptq(), "disk": True},
    "disk-awq": lambda: {"recipe": awq(), "disk": True},
    "disk-fp8": lambda: {"recipe": rounding("FP8"), "disk": True},
    "disk-tied": lambda: {"recipe": gptq(), "disk": True, "source": "gemma"},
    "layerwise-gptq": lambda: {"recipe": gptq(), "layerwise_compression": True},
    "layerwise-awq": lambda: {
        "recipe": awq(),
        "layerwise_compression": True,
        "pipeline": "sequential",
    },
    "layerwise-fp8": lambda: {"recipe": rounding("FP8"), "layerwise_compression": True},
    "layerwise-nvfp4-disk": lambda: {
        "recipe": rounding("NVFP4"),
        "layerwise_compression": True,
        "disk": True,
    },
    "copied-gptq": lambda: {"recipe": smooth_gptq(), "edit": onload_copies},
    "copied-awq": lambda: {"recipe": awq(), "edit": onload_copies},
    "copied-fp8": lambda: {"recipe": rounding("FP8"), "edit": onload_copies},
    "quip": lambda: {
        "recipe": [QuIPModifier(rotations=["v"], transform_type="random-hadamard"), gptq()]
    },
}


def source_of(case):
    return CASES[case]().get("source", "llama")


def quantize(case, source, out, *, seed=0, rows_seed=0, **changes):
    """`seed=None` is a script that seeds nothing."""
    if seed is not None:
        transformers.set_seed(seed)
    keywords = CASES[case]() | changes
    keywords.pop("source", None)
    if keywords.pop("disk", False):
        offload = {"device_map": "auto_offload", "max_memory": {"cpu": 1}}
        # Its files are named by addresses, which a forked attempt would choose again.
        folder = tempfile.mkdtemp(dir=os.path.dirname(out))
        with load_offloaded_model():
            model = _load(source, offload_folder=folder, **offload)
        assert model.model.layers[0].self_attn.q_proj._parameters.offload_device == "disk"
    else:
        model = _load(source)
    keywords.pop("edit", id)(model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    rank = dist.get_rank() if dist.is_initialized() else 0
    rows = texts(12, seed=None if seed is None else rows_seed + rank)
    rows = datasets.Dataset.from_dict(dict(tokenizer(rows, return_token_type_ids=False)))
    rows = keywords.pop("rows", lambda rows: rows.shuffle())(rows)
    # Fewer than there are, so each pass draws its own rows as well as their order.
    keywords = {"num_calibration_samples": 8, "processor": tokenizer} | keywords
    llmcompressor.oneshot(model=model, dataset=rows, **keywords)
    model.save_pretrained(out, save_compressed=True)


def quantize_by_name(source, out):
    """llm-compressor loads the model, tokenizes the rows and saves, all by itself."""
    transformers.set_seed(0)
    rows = datasets.Dataset.from_dict({"text": texts(12)})
    keywords = {"num_calibration_samples": 8, "max_seq_length": 32, "output_dir": str(out)}
    llmcompressor.oneshot(model=str(source), dataset=rows, recipe=gptq(), **keywords)


def quantize_divided_rows(source, out, seen):
    """Each rank takes its part of seven rows. The file `seen` gets a line for each use of one."""
    transformers.set_seed(0)
    calibrate = GPTQModifier.calibrate_module

    def noting(modifier, module, inputs, output):
        if (name := modifier._module_names[module]).endswith("q_proj"):
            with open(seen, "a") as file:
                print(name, inputs[0].shape[1], file=file)
        calibrate(modifier, module, inputs, output)

    GPTQModifier.calibrate_module = noting
    rows = [texts(1, length, seed=length)[0] for length in range(20, 27)]
    rows = rows[dist.get_rank() :: dist.get_world_size()]
    model, tokenizer = _load(source), transformers.AutoTokenizer.from_pretrained(source)
    rows = datasets.Dataset.from_dict(dict(tokenizer(rows, return_token_type_ids=False)))
    keywords = {"num_calibration_samples": 7, "processor": tokenizer}
    llmcompressor.oneshot(model=model, dataset=rows, recipe=gptq(), **keywords)
    model.save_pretrained(out, save_compressed=True)


def quantize_two_models(source, out):
    quantize("gptq", source, out / "first")
    quantize("fp8-static", source, out / "second", seed=None)


def quantize_one_model_twice(source, out):
    def first_job(model):
        rows = datasets.Dataset.from_dict({"text": texts(12)})
        recipe = gptq(targets="re:.*self_attn.*proj$")
        llmcompressor.oneshot(model=model, dataset=rows, recipe=recipe, max_seq_length=32)

    recipe = rounding("FP8", targets="re:.*mlp.*proj$")
    quantize("gptq", source, out, edit=first_job, recipe=recipe)


def _load(source, **keywords):
    return transformers.AutoModelForCausalLM.from_pretrained(source, **keywords)


@functools.cache
def prepare():
    """Adds the points `pass`, `layer` and `save`, and works around what needs a GPU."""
    update_event = Modifier.update_event

    def reaching(modifier, state, event, **keywords):
        is_last = modifier is llmcompressor.active_session().lifecycle.recipe.modifiers[-1]
        update_event(modifier, state, event, **keywords)
        if is_last and event.type_.name == "CALIBRATION_START":
            reach("pass")
        elif is_last and keywords.get("modules"):
            # The layer's weights are changed, and its outputs are not yet propagated.
            reach("layer")

    Modifier.update_event = reaching
    reach_on_call(compressed_tensors_utils, "resave_config", "save")
    torch.set_num_threads(1)
    torch.Tensor.pin_memory = torch.Tensor.clone
    # On the CPU its ranks do not wait for one another's results, so no two runs would agree.
    for modifier in (GPTQModifier, QuantizationModifier):
        module = sys.modules[modifier.__module__]
        broadcast = module.broadcast_qparams_and_cleanup
        module.broadcast_qparams_and_cleanup = functools.partial(broadcast, skip_cpu=False)


def join_ranks(rank, meeting, size=2):
    """Also works around what llm-compressor's ranks can do only on GPUs."""
    os.environ["RANK"] = str(rank)
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=size)
    onload_copies()

    def summed(tensors):
        tensors = [tensor.clone() for tensor in tensors]
        for tensor in tensors:
            dist.all_reduce(tensor)
        return tensors

    sys.modules["llmcompressor.modifiers.transform.awq.base"]._allreduce_data_sum = summed
    wrapper = torch.nn.parallel.DistributedDataParallel
    wrap = wrapper.__init__
    wrapper.__init__ = lambda self, block, device_ids, **keywords: wrap(self, block, **keywords)


def attempt(root, *arguments, install=None, ranks=None, script=quantize, **keywords):
    """With no `root`, this is stock llm-compressor. `ranks` are the arguments of `join_ranks`."""
    import stepkeep
    from stepkeep.llmcompressor._passes import _TracedPass

    prepare()
    reach_on_call(_TracedPass, "_forward", "replay")
    warnings.simplefilter("error", stepkeep.RunWarning)
    if ranks is not None:
        join_ranks(*ranks)
    if root is not None:
        stepkeep.llmcompressor.install(root, **{"background": False} | (install or {}))
    script(*arguments, **keywords)


if __name__ == "__main__":
    prepare()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        dist.init_process_group("gloo")
    kill_at(sys.argv[4] if sys.argv[4:] and os.environ.get("RANK", "1") == "1" else None)
    quantize(*sys.argv[1:4])
