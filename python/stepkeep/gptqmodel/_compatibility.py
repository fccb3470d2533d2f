"""Which jobs may have a checkpoint."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import stepkeep

from ._seams import HOST
from ._types import FAILED, PASSED

_OPTIONS = ("lm_head", "gptaq", "foem", "rotation")
_DYNAMIC_FIELDS = {"bits", "group_size", "sym", "desc_act", "mse", "damp_percent"}


class _Refused(stepkeep.Invalid, NotImplementedError):
    """GPTQModel itself refuses a checkpoint with `NotImplementedError`."""


def admit(
    host: SimpleNamespace,
    allow_unknown: bool,
    model: Any,
    *,
    embed_quant_config: object = None,
    adapter: object = None,
) -> None:
    """Stands in for `validate_checkpoint_support`. It admits all that GPTQModel admits."""
    try:
        host.validate_checkpoint_support(
            model, embed_quant_config=embed_quant_config, adapter=adapter
        )
        return
    except NotImplementedError:
        pass
    kind, method = model.model.config.model_type, _method(model.quantize_config)
    if why := FAILED.get((kind, method)):
        raise _Refused(
            f"a {kind} model cannot have a checkpoint with {method}: {why}; quantize it without one"
        )
    unknown = list(_unknown(model))
    arguments = {"embed_quant_config": embed_quant_config, "adapter": adapter}
    unknown += [f"the option {name}" for name, value in arguments.items() if value is not None]
    if unknown and not allow_unknown:
        raise _Refused(
            f"stepkeep has not tested {', '.join(dict.fromkeys(unknown))}, so a resume might give "
            "a different model; install(allow_unknown=True) tries it anyway"
        )


def _method(settings: Any) -> str:
    # Rounding to nearest calls itself GPTQ, whose format it writes.
    is_rtn = settings.method == "gptq" and settings.uses_weight_only_lifecycle()
    return "rtn" if is_rtn else str(settings.method.value)


def _unknown(model: Any) -> Iterator[str]:
    settings, kind = model.quantize_config, model.model.config.model_type
    if not HOST.is_known:
        yield f"gptqmodel {HOST.version} (it knows {HOST.works})"
    if (method := _method(settings)) not in PASSED:
        yield f"the method {method} with a model or options that GPTQModel's checkpoints refuse"
    elif kind not in PASSED[method]:
        yield f"the model type {kind} with {method}"
    if not type(model.model).__module__.startswith("transformers."):
        yield f"the model's own code ({type(model.model).__name__})"
    for name in (*_OPTIONS, "adapter", "activation_mode"):
        if getattr(settings, name, None):
            yield f"the option {name}"
    if not settings.true_sequential:
        yield "the option true_sequential=False"
    # AWQ quantizes without a rule's fields and packs with them, which no resume can load.
    known = _DYNAMIC_FIELDS if method == "gptq" else set()
    for overrides in (settings.dynamic or {}).values():
        for name in sorted(set(overrides or ()) - known):
            yield f"the field {name} in dynamic with {method}"
