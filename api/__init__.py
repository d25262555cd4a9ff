"""One public function per command. Each imports its heavy dependencies only when called.

Results are dictionaries, whose types `result_types` and `report_types` declare.
"""

from ..plant.code_permission import allow_code
from .adaptation import adapt
from .benchmarking import bench
from .deployment import deploy
from .evaluation import evaluate
from .excitation import excite
from .fitting import fit
from .parameter_sweep import sweep
from .pipeline import run
from .plc_program import plc
from .recording_replay import replay
from .remote_control import control
from .scenario_setup import check, list_examples, new, schema
from .training import export, train
from .twin_server import twin
from .wiring_check import check_wiring

__all__ = [
    "adapt",
    "allow_code",
    "bench",
    "check",
    "check_wiring",
    "control",
    "deploy",
    "evaluate",
    "excite",
    "export",
    "fit",
    "list_examples",
    "new",
    "plc",
    "replay",
    "run",
    "schema",
    "sweep",
    "train",
    "twin",
]
