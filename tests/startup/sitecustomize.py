"""Runs first in each Python that the tests start, and in each that those start in turn.

Importing torch and Lightning makes a million objects that live until the exit. The collector walks
them again and again, which takes a third of the import's time. Here it sees each of them once,
and is back to normal when `lightning_gnn` has been imported.
"""

import atexit
import gc
import sys
from types import SimpleNamespace

_usual = gc.get_threshold()


def _keep_survivors(phase, _):
    if phase == "start":
        return
    gc.freeze()
    if hasattr(sys.modules.get("lightning_gnn"), "__all__"):
        gc.set_threshold(*_usual)
        gc.callbacks.remove(_keep_survivors)


gc.set_threshold(10_000)
gc.callbacks.append(_keep_survivors)
atexit.register(gc.unfreeze)  # or Triton reports the frozen objects as leaks
# Where SciPy is installed, torchmetrics spends a second importing this, for its audio metrics.
sys.modules["scipy.signal"] = SimpleNamespace(hamming=None)
