"""Stores a weight of up to 4 bits in a quarter of its size.

Tuning leaves each element at `(code - zero point) * scale`. The scales and zero points are saved
anyway, so the codes are enough. They are used only if they give back every bit of the weight.
"""

import importlib
from collections.abc import Iterator
from typing import Any

_ELEMENTS_AT_ONCE = 1 << 24


def encode(layer: Any) -> Any:
    """Two codes in each byte, or None if the layer's weight is not of that form."""
    torch, pieces = importlib.import_module("torch"), []
    if not _has_grid(torch, layer):
        return None
    for rows, scale, zero in _grid(torch, layer):
        codes = ((rows / scale).round() + zero).clamp(0, 15).to(torch.uint8)
        pieces.append(codes[:, ::2] | codes[:, 1::2] << 4)
        again = _values(torch, pieces[-1], scale, zero).to(rows.dtype)
        if not torch.equal(again.view(torch.uint8), rows.contiguous().view(torch.uint8)):
            return None
    return torch.cat(pieces)


def decode_into(layer: Any, packed: Any) -> None:
    """Writes the weight from its codes. The scales and zero points must be loaded first."""
    torch = importlib.import_module("torch")
    for rows, scale, zero in _grid(torch, layer):
        piece, packed = packed[: len(rows)], packed[len(rows) :]
        rows.copy_(_values(torch, piece.to(rows.device), scale, zero))


def _has_grid(torch: Any, layer: Any) -> bool:
    scale, zero = getattr(layer, "scale", None), getattr(layer, "zp", None)
    if not (torch.is_tensor(scale) and layer.weight.ndim == 2 and type(layer.group_size) is int):
        return False
    height, width = layer.weight.shape
    shape = (height, -(-width // _group_size(layer)))
    has_zero = isinstance(zero, int | float) or getattr(zero, "shape", None) == shape
    return bool(has_zero and getattr(scale, "shape", None) == shape and width % 2 == 0)


def _group_size(layer: Any) -> int:
    return int(layer.group_size if layer.group_size > 0 else layer.weight.shape[1])


def _grid(torch: Any, layer: Any) -> Iterator[list[Any]]:
    """A few rows of the weight at a time, with the scale and the zero point of each element."""
    weight = layer.weight.data
    height, width = max(1, _ELEMENTS_AT_ONCE // weight.shape[1]), weight.shape[1]
    zeros = torch.as_tensor(layer.zp).expand(layer.scale.shape)
    for rows, *groups in zip(*(t.split(height) for t in (weight, layer.scale, zeros)), strict=True):
        groups = [each.detach().to(rows.device, torch.float32) for each in groups]
        yield [rows, *(g.repeat_interleave(_group_size(layer), 1)[:, :width] for g in groups)]


def _values(torch: Any, packed: Any, scale: Any, zero: Any) -> Any:
    return (torch.stack([packed & 15, packed >> 4], -1).flatten(1) - zero) * scale
