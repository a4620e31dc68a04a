"""Makes the checkout's top-level `configs/` importable as `asc_jax.configs`.

A wheel contains that directory as a regular package, which takes precedence over this module.
"""

import pkgutil
from pathlib import Path

import lazy_loader

__path__ = [str(Path(__file__).parent.parent / "configs")]
__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, submodules=[module.name for module in pkgutil.iter_modules(__path__)]
)
