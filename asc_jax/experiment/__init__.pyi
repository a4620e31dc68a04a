from .conformance import check_system as check_system
from .monitoring import write_activity_report as write_activity_report
from .robustness import measure_robustness as measure_robustness
from .selftest import run_selftest as run_selftest
from .sweep import run_sweep as run_sweep
from .train import run as run
