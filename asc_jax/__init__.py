"""Acoustic scene classification in JAX.

Submodules are imported lazily, so importing the package is fast and has no side effects. Each
package's `__init__.pyi` lists its exports, for `lazy_loader` and for type checkers.
"""

import time

import lazy_loader

__version__ = "0.4.0"

IMPORT_TIME_NS = time.time_ns()
"""A source file modified after this time may differ from the code that this process runs."""


def __getattr__(name: str) -> object:
    # Parsing the stub dominates the import time, so it is deferred until the first use.
    get_export, _, export_names = lazy_loader.attach_stub(__name__, __file__)
    return export_names if name == "__all__" else get_export(name)


def __dir__() -> object:
    return __getattr__("__all__")
