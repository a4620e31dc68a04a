"""Complete classifiers, from audio to class probabilities. Each is a subclass of `System`."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
