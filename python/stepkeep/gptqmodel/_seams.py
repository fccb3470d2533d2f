"""The names in GPTQModel that the plug-in calls or replaces."""

from types import SimpleNamespace

from .._plugin import Host

HOST = Host("gptqmodel", works="7.7.0")

CHECKPOINTS = "gptqmodel.looper.gptq_checkpoint"
QUANTIZE = "gptqmodel.models.base:BaseQModel.quantize"
SESSION = f"{CHECKPOINTS}:checkpoint_session"
VALIDATE = f"{CHECKPOINTS}:validate_checkpoint_support"

_PARAMETERS = {
    SESSION: "config model",
    QUANTIZE: "checkpoint calibration_sort",
    VALIDATE: "model embed_quant_config adapter",
    f"{CHECKPOINTS}:ContinuationCodec": "",
    f"{CHECKPOINTS}:QuantizationCheckpointAdapter": "",
    f"{CHECKPOINTS}:_checkpoint_quantization_identity": "config",
    f"{CHECKPOINTS}:_source_identity": "model",
    f"{CHECKPOINTS}:restore_packed_module": "spec name",
    "gptqmodel.looper.checkpoint:CheckpointStopped": "",
    "gptqmodel.looper.checkpoint_store:CheckpointConfig": "path",
    "gptqmodel.looper.checkpoint_store:CheckpointCorrupt": "",
    "gptqmodel.looper.checkpoint_store:CheckpointError": "",
    "gptqmodel.looper.input_cache:InputCache": "",
    "gptqmodel.utils.device_telemetry:emit_device_telemetry": "",
    "gptqmodel.utils.offload:disk_offload": "offload_buffers",
    "gptqmodel.utils.looper_helpers:find_last_quantized_layer_index": "layer_modules layer_names",
}


def find() -> SimpleNamespace:
    """GPTQModel's own objects, each by the last part of its name."""
    return SimpleNamespace(
        **{
            seam.replace(":", ".").rpartition(".")[2].lstrip("_"): HOST.find(
                seam, takes=parameters.split()
            )
            for seam, parameters in _PARAMETERS.items()
        }
    )
