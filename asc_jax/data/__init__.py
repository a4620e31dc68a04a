"""Audio decoding, clip listings, folds and public data sets. This package does not import JAX."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
