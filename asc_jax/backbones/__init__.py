"""Pretrained networks whose layer outputs are pooled over time into one vector each."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
