from . import batching as batching, segments as segments, streaming as streaming
from .batching import (
    Batches as Batches,
    Step as Step,
    batchable as batchable,
    map_batched as map_batched,
)
from .registry import (
    Backbone as Backbone,
    load_backbone as load_backbone,
    pretrained as pretrained,
    register_backbone as register_backbone,
)
from .segments import mean as mean, pure_mean as pure_mean
from .streaming import join as join, to_bucket as to_bucket, windows as windows
