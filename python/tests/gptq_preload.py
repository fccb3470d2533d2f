"""For the fork server: imports GPTQModel, and does the set-up that each tiny job would repeat."""

import gc
import logging
import os
from unittest import mock

ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "GPTQMODEL_CPU_WORKERS": "2",
    # It would be compiled first.
    "GPTQMODEL_DISABLE_PACK_EXT": "1",
    "HF_HUB_OFFLINE": "1",
    # Its log then draws no bars, and has no thread for them that a fork would lose.
    "LOGBAR_DISABLE_NOTEBOOK_DETECTION": "1",
    "TERM": "dumb",
}

with mock.patch.dict(os.environ, ENVIRONMENT):
    os.environ.pop("PYTEST_CURRENT_TEST", None)
    import datasets  # noqa: F401
    import defuser.defuser  # noqa: F401
    import gptq_models  # noqa: F401
    import logbar.buffer
    import stepkeep.gptqmodel  # noqa: F401
    from gptqmodel.looper import awq_processor, gptq_checkpoint, module_looper  # noqa: F401
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    get_checkpoint_conversion_mapping("llama")
    # It writes and syncs a large file, for a line of its log.
    module_looper.io_write_performance(True)

# Drawing its tables takes a fifth of a tiny job.
logging.disable(logging.INFO)
# Each of these writers waits for a thread, which a fork does not have.
os.register_at_fork(after_in_child=logbar.buffer._CACHED_WRAPPERS.clear)
# GPTQModel collects garbage after each layer, which would take longer than a tiny layer does.
gc.freeze()
