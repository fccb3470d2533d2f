"""What the plug-ins for quantizers share. Like them, it uses only stepkeep's public API.

A *host* is the quantizer. A *seam* is a name in the host that a plug-in calls or replaces. A *job*
is one call of the host that quantizes a model; each has a root of its own. A plug-in looks so:

    HOST = Host("some-host", works="1.2.3")

    def install(root, *, allow_unknown=False, **run_keywords):
        original = HOST.find("some_host.loop:Loop.run", takes=["self", "model"])
        jobs = Jobs(HOST, root, allow_unknown=allow_unknown, **run_keywords)

        def run(self, model):
            jobs.refuse_unknown(options_whose_state_is_unknown(self))
            identity = {"weights": weights_identity(model), "data": data_digest(self.rows)}
            with jobs.run(layer_names, identity) as run:
                ...

        HOST.patch({"some_host.loop:Loop.run": run})

    uninstall = HOST.unpatch

Its `__main__` is `launch("stepkeep.somehost", "some_host")`.
"""

from .host import Host
from .identity import as_text, data_digest, full_name, hub_digest, loaded_identity, weights_identity
from .jobs import Jobs, check_keywords
from .launcher import launch

__all__ = [
    "Host",
    "Jobs",
    "as_text",
    "check_keywords",
    "data_digest",
    "full_name",
    "hub_digest",
    "launch",
    "loaded_identity",
    "weights_identity",
]
