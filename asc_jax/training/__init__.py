"""The training loop and step, with augmentations, penalties and learning-rate schedules."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
