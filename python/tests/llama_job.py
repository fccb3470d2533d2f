"""Smooths and rounds a transformers model: llama_job.py HOW MODEL FOLDER [KILL_IN].

Each step folds a scale into the norm before its module, as AWQ does.
"""

import os
import signal
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import stepkeep
import torch
from transformers import AutoModelForCausalLM

TOKENS = torch.arange(100, 164).view(2, -1)


def with_accelerate(source, folder):
    places = {"model.embed_tokens": "cpu", "lm_head": "cpu", "model.layers": "disk"}
    places |= {"model.norm": "cpu", "model.rotary_emb": "cpu"}
    model = AutoModelForCausalLM.from_pretrained(source, device_map=places, offload_folder=folder)

    def change(module, function):
        weights = module._hf_hook.weights_map
        weights.dataset.state_dict[f"{weights.prefix}weight"] = function(weights["weight"])

    return model, change, None


def with_compressed_tensors(source, folder):
    from compressed_tensors.offload import from_accelerate, update_offload_parameter

    from_accelerate(model := with_accelerate(source, folder)[0])

    def change(module, function):
        update_offload_parameter(module, "weight", function(module.weight))

    return model, change, None


def with_torchao(source, folder):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def change(module, function):
        module.weight.data.copy_(function(module.weight))

    model = AutoModelForCausalLM.from_pretrained(source)
    return model, change, lambda mlp: quantize_(mlp, Int8WeightOnlyConfig())


LOADERS = {
    "accelerate": with_accelerate,
    "compressed-tensors": with_compressed_tensors,
    "torchao": with_torchao,
}


@torch.no_grad()
def run(how, source, folder, kill_in=None):
    """Returns the logits, and the tensors that `save_pretrained` writes if it can."""
    folder.mkdir(exist_ok=True)
    model, change, finish = LOADERS[how](source, tempfile.mkdtemp(dir=folder))
    names = [f"model.layers.{i}.mlp" for i in range(len(model.model.layers))]
    torch.manual_seed(0)
    with stepkeep.Run(folder / "ckpt", names, background=False) as run:
        run.track(model, strict=True)
        for step in run:
            hidden = model.model(TOKENS).last_hidden_state
            scale = hidden.abs().mean((0, 1)).clamp(0.5, 2)
            norm = model.model.layers[step.index].post_attention_layernorm
            change(norm, lambda weight, scale=scale: weight / scale)
            for linear in (step.module.gate_proj, step.module.up_proj):
                change(linear, lambda weight, scale=scale: (weight * scale * 16).round() / 16)
            if finish is not None:
                finish(step.module)
            if step.index == kill_in:
                os.kill(os.getpid(), signal.SIGKILL)
    found = {"logits": model(TOKENS).logits}
    if finish is None:
        model.save_pretrained(folder / "out")
        for file in (folder / "out").glob("*.safetensors"):
            found |= safetensors.torch.load_file(file)
    return {name: tensor.view(torch.uint8).numpy().tobytes() for name, tensor in found.items()}


if __name__ == "__main__":
    run(sys.argv[1], sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]))
