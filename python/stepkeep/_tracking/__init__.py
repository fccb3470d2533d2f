"""`run.track`: saves what each step changes in a torch model, and loads it again.

A *slot* is one thing that a module holds, such as `layers.3.norm.weight` (`model/`). A *scan* notes
every slot's layout and fingerprint, so two scans tell what a step changed (`detection/`). A step's
*record* has the slots of its own module and the changed ones elsewhere (`records/`). A resume loads
each slot from the last record that has it. The *origin* is the first attempt's scan, with which a
resume notices another model.

Start at `module_store.py`. `change_store.py` serves `run.track_changes`, whose steps have no module
and whose records have only what changed.
"""

from .change_store import ChangeStore
from .module_store import ModuleStore

__all__ = ["ChangeStore", "ModuleStore"]
