"""Runs experiments under one protocol: training, evaluation, fusion and reproduction of papers."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "conformance": ["check_system", "run_selftest"],
        "evaluate": ["measure_robustness"],
        "monitoring": ["write_activity_report"],
        "sweep": ["run_sweep"],
        "train": ["run"],
    },
)
