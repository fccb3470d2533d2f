"""What the store needs to know of any tensor: plain, meta, sharded or of a subclass."""

from typing import Any

from ..._tensors import torch_backend
from ..._tensors.layout import span

NO_DATA = "a meta tensor"
"""Also said of a lazy parameter, and of a tensor whose storage was released."""


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "_local_tensor") and hasattr(tensor, "placements")


def local(tensor: Any) -> Any:
    """This rank's shard of a DTensor, or else the tensor itself."""
    return tensor._local_tensor if is_sharded(tensor) else tensor


def is_plain(tensor: Any) -> bool:
    """Whether it is dense and of no subclass. It may still have no data."""
    torch = torch_backend.loaded()
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
    )


def has_data(tensor: Any) -> bool:
    tensor = local(tensor)
    if torch_backend.loaded().nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return False
    if not is_plain(tensor) or not tensor.numel():
        return True
    return not torch_backend.is_truncated(
        tensor, span(tensor.shape, tensor.stride()) * tensor.itemsize
    )


def address(tensor: Any) -> int:
    """A number for a plain tensor's first byte, which tells overlaps. It is 0 if there is none."""
    if not tensor.numel():
        return 0
    if tensor.is_cpu:
        return int(tensor.data_ptr())
    # On some devices a storage's pointer is a handle, and says nothing of its extent.
    storage = tensor.untyped_storage().data_ptr()
    return int((storage << 64) + tensor.storage_offset() * tensor.itemsize)


def parts(tensor: Any) -> list[Any]:
    """Plain tensors that hold its data, as far as they can be found."""
    torch = torch_backend.loaded()
    if not has_data(tensor):
        return []
    if is_plain(tensor):
        return [tensor]
    if is_sharded(tensor):
        return parts(tensor._local_tensor)
    if hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [part for each in inner if torch_backend.is_tensor(each) for part in parts(each)]
    if tensor.is_quantized:
        return [tensor.int_repr()]
    if tensor.is_sparse:
        return [tensor._values(), tensor._indices()]
    if tensor.is_sparse_csr:
        return [tensor.values()]
    inner = [value for value in vars(tensor).values() if torch_backend.is_tensor(value)]
    if tensor.layout is torch.strided and not tensor.is_nested and tensor.data_ptr():
        inner.insert(0, own_data(tensor))
    return [part for part in inner if is_plain(part) and has_data(part)]


def own_data(tensor: Any) -> Any:
    """The memory of a subclass that wraps no other tensor, as a plain tensor."""
    torch = torch_backend.loaded()
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach().as_subclass(torch.Tensor)


def version(tensor: Any) -> int:
    """torch's count of changes in place. It misses `.data` and inference tensors."""
    return 0 if tensor.is_inference() else int(tensor._version)


def bits(tensor: Any) -> Any:
    """A view as integers, for which torch has every kernel that it lacks for FP8 and FP4."""
    torch = torch_backend.loaded()
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    if tensor.is_conj() or tensor.is_neg() or tensor.itemsize not in integers:
        return tensor
    return tensor.detach().view(integers[tensor.itemsize])


def copy_into(target: Any, value: Any) -> None:
    # Unlike `no_grad`, this also allows for a model that was loaded in inference mode.
    with torch_backend.require().inference_mode():
        if not (target.is_conj() or target.is_neg()):
            target, value = bits(target), bits(value)
        # An expanded tensor shows each element many times, and torch refuses to write it so.
        once = tuple(slice(None) if stride else slice(1) for stride in target.stride())
        target[once].copy_(value[once])
