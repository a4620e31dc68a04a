"""Per-layer classifiers: SVMs, sparse representation, incoherent dictionaries and ridge regression.

`svm`, `nystroem`, `sparse` and `dlsi` have the same interface. `layers` is a list of unit vectors,
each `[clips, width]` with any width, and `labels` contains every class index from 0 up.

- `tune(layers, labels, folds, options)` returns each layer's hyperparameters, selected by
  cross-validation. They include the `temperature` that converts class scores to probabilities.
- `fit(layers, labels, settings, options)` returns each layer's `Model`, a named tuple of arrays.
- `class_scores(model, vectors, options)` is a pure JAX function for one layer.
  `batching.score_layers` applies it to several.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
