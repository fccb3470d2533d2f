"""Rounds a Llama-type model to 4 bits, layer by layer, in plain PyTorch. Kill it and run it again.

    python examples/pytorch_layers.py --model HuggingFaceTB/SmolLM2-135M-Instruct

The weights stay floats, so that the loop is the only thing to look at.
"""

import argparse
from pathlib import Path
from typing import Any

import stepkeep
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

BITS, GROUP = 4, 64
TEXT = Path(__file__).parent / "quantize" / "src" / "calibration.txt"


def round_in_place(linear: Any, inputs: tuple[torch.Tensor]) -> None:
    """Gives each group the scale that hurts a random half of these inputs least."""
    rows = inputs[0].flatten(0, -2)
    energy = rows[torch.randperm(len(rows))[::2]].square().mean(0).view(-1, GROUP)
    groups = linear.weight.view(len(linear.weight), -1, GROUP)
    top = 2 ** (BITS - 1)
    widest = groups.abs().amax(-1, keepdim=True).clamp(min=1e-8) / (top - 1)
    scales = torch.stack([widest * shrink for shrink in (1.0, 0.9, 0.8, 0.7)])
    rounded = (groups / scales).round().clamp(-top, top - 1) * scales
    best = ((rounded - groups).square() * energy).sum(-1, keepdim=True).argmin(0, keepdim=True)
    groups.copy_(rounded.take_along_dim(best, 0)[0])


def quantize_in_place(model: Any, layer: Any, hidden: torch.Tensor) -> torch.Tensor:
    """Rounds each linear layer just before it runs, and returns the next layer's input."""
    linears = [module for module in layer.modules() if isinstance(module, torch.nn.Linear)]
    hooks = [linear.register_forward_pre_hook(round_in_place) for linear in linears]
    rotary = model.model.rotary_emb(hidden, torch.arange(hidden.shape[1])[None])
    hidden = layer(hidden, position_embeddings=rotary)
    for hook in hooks:
        hook.remove()
    return hidden


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--root", default="ckpt/pytorch")
    parser.add_argument("--out", default="quantize-out/pytorch")
    parser.add_argument("--device-check", default="strict")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)

    folder = args.model
    if not Path(folder).is_dir():
        folder = snapshot_download(args.model, allow_patterns=["*.json", "*.safetensors"])
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(folder)(TEXT.read_text()[:20_000]).input_ids[:2048]
    layers = [f"model.layers.{i}" for i in range(len(model.model.layers))]
    weights = [stepkeep.fingerprint(file) for file in sorted(Path(folder).glob("*.safetensors"))]
    identity = {"bits": BITS, "group": GROUP, "weights": weights, "tokens": tokens}

    with stepkeep.Run(
        args.root,
        layers,
        identity,
        device_check=args.device_check,
        stop_signals=("INT", "TERM"),
        progress=True,
    ) as run:
        run.track(model, strict=True)
        print(f"starting after {run.cursor} of {len(layers)} layers", flush=True)
        if run.cursor == 0:
            run.state["hidden"] = model.model.embed_tokens(torch.tensor(tokens).view(8, -1))
        for step in run:
            run.state["hidden"] = quantize_in_place(model, step.module, run.state["hidden"])
    model.save_pretrained(args.out)


if __name__ == "__main__":
    main()
