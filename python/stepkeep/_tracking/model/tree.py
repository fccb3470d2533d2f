"""The modules of a model, by paths that leave out wrappers such as `torch.compile` and DDP."""

from collections.abc import Callable, Container, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from ..._errors import Invalid
from ..._tensors import torch_backend

_WRAPPERS = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
}
"""torch's wrappers, each with the name of the module in it."""
_LONGEST_PATH = 10_000
NAMING = 'use names from model.named_modules(), such as "model.layers.0"'


class Traits(NamedTuple):
    """What a module's class says about it."""

    name: str
    wraps: str | None
    reshards: bool
    """Whether it is under FSDP2, which may leave gathered copies in place of the shards."""
    adds_state: bool
    """Whether it adds entries of its own to a `state_dict()`."""
    overrides_state_dict: bool


class Node(NamedTuple):
    path: str
    module: Any
    hook: Any
    """The accelerate hook that offloads the module's tensors, if any. It may be an ancestor's."""
    prefix: str
    """What comes before a tensor's name in that hook's map."""


@lru_cache(maxsize=4096)
def traits(cls: type) -> Traits:
    base = torch_backend.require().nn.Module
    ancestors = [c.__name__ for c in cls.__mro__ if c.__module__.startswith("torch.")]

    def overrides(method: str) -> bool:
        return getattr(cls, method) is not getattr(base, method)

    return Traits(
        name=class_name(cls),
        wraps=next((_WRAPPERS[name] for name in ancestors if name in _WRAPPERS), None),
        reshards="FSDPModule" in ancestors,
        adds_state=overrides("get_extra_state") or overrides("_save_to_state_dict"),
        overrides_state_dict=overrides("state_dict"),
    )


def class_name(cls: type) -> str:
    return f"{cls.__module__.replace('__mp_main__', '__main__')}.{cls.__qualname__}"


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def parent(path: str) -> str:
    return path.rpartition(".")[0]


def leaf(path: str) -> str:
    return path.rpartition(".")[2]


def lies_in(path: str, ancestors: Container[str]) -> bool:
    while path not in ancestors:
        if not path:
            return False
        path = parent(path)
    return True


def is_within(path: str, ancestor: str) -> bool:
    return not ancestor or path == ancestor or path.startswith(ancestor + ".")


def root(model: Any) -> Node:
    return _node("", model, None, "")


def walk(top: Node, skips: Callable[[Node], bool] | None = None) -> Iterator[Node]:
    """Yields each module, parents first. A shared module comes once for each of its paths.

    A node for which `skips` is true is left out, with all below it.
    """
    stack = [top]
    while stack:
        if len((node := stack.pop()).path) > _LONGEST_PATH:
            raise Invalid(
                f"the model contains itself, as at {node.path[:60]}...; a module must not have its "
                "parent as a submodule"
            )
        if skips is not None and skips(node):
            continue
        yield node
        if children := node.module._modules.items():
            stack += [_child(node, *child) for child in reversed(children) if child[1] is not None]


def at(model: Any, path: str) -> Node | None:
    node = root(model)
    for name in filter(None, path.split(".")):
        if name not in node.module._modules or node.module._modules[name] is None:
            return None
        node = _child(node, name, node.module._modules[name])
    return node


def find(model: Any, dotted: str) -> Node | None:
    """Like `at`, for a name that may include wrappers, also ones that are not there any more."""
    node, wrapper = root(model), model
    for name in filter(None, dotted.split(".")):
        if traits(wrapper.__class__).wraps == name:
            wrapper = getattr(wrapper, name)
        elif name in node.module._modules and node.module._modules[name] is not None:
            wrapper = node.module._modules[name]
            node = _child(node, name, wrapper)
        elif name not in _WRAPPERS.values():
            return None
    return node


def step_path(model: Any, name: str) -> str:
    """The path of the module that a step names."""
    if (found := find(model, name)) is not None:
        return found.path
    # Attributes lead to modules too, as `base_model` does.
    try:
        module = root(model.get_submodule(name)).module
    except AttributeError as error:
        raise Invalid(
            f"the step {name!r} names no submodule of the model: {error}; {NAMING}"
        ) from None
    for node in walk(root(model)):
        if node.module is module:
            return node.path
    raise Invalid(f"the step {name!r} names a module that is not registered in the model; {NAMING}")


def step_module(model: Any, name: str, path: str) -> Any:
    """The module that a step names, with its wrappers if it has any."""
    try:
        return model.get_submodule(name)
    except AttributeError as error:
        if (owner := at(model, parent(path))) is None or at(model, path) is None:
            raise Invalid(
                f"the step {name!r} names no submodule of the model any more: {error}; an earlier "
                "step must not remove it"
            ) from None
        return owner.module._modules[leaf(path)] if path else model


def _child(node: Node, name: str, module: Any) -> Node:
    if node.hook is not None and node.hook.place_submodules:
        return _node(join(node.path, name), module, node.hook, f"{node.prefix}{name}.")
    return _node(join(node.path, name), module, None, "")


def _node(path: str, module: Any, hook: Any, prefix: str) -> Node:
    while (inner := traits(module.__class__).wraps) is not None:
        module = getattr(module, inner)
    if (own := vars(module).get("_hf_hook")) is not None and (own := _offloading(own)) is not None:
        return Node(path, module, own, "")
    return Node(path, module, hook, prefix)


def _offloading(hook: Any) -> Any:
    """Finds the offloading hook among accelerate's hooks, which can be chained and nested."""
    if getattr(hook, "offload", False) and getattr(hook, "weights_map", None) is not None:
        return hook
    return next(filter(None, map(_offloading, getattr(hook, "hooks", ()))), None)
