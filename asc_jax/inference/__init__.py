"""Inference with a saved model: prediction, out-of-distribution detection and ONNX export."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
