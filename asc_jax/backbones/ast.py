"""AST on clips of any length: consecutive windows, with each layer averaged over frequency."""

import functools
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from asc_jax.arrays import Array
from asc_jax.backbones import streaming
from asc_jax.errors import require_range
from asc_jax.features.pooling import Summary, concatenate_summaries, summarise, weight_summary
from asc_jax.models import ast
from asc_jax.models.ast import Ast
from asc_jax.storage.files import Tree, unpack_json
from asc_jax.storage.hub_checkpoints import read_ast


def split_windows(module: Ast, blocks: Iterable[Array]) -> Iterator[tuple[Array, np.ndarray]]:
    """Yields padded waveforms, each with its valid length. Every frame is in exactly one."""
    size = ast.count_samples(module.frame_count)
    for window, _ in streaming.windows(blocks, size, module.frame_count * ast.HOP_SAMPLES):
        yield streaming.to_bucket(window, [size]), np.array(len(window), np.int32)


def pool_window(
    module: Ast, variables: Tree, waveform: Array, length: Array, pooling: str
) -> Summary:
    """Summarises all outputs of one window, over the columns of patches that have no padding."""
    outputs: Any = module.apply(variables, waveform, length)
    last_frames = np.arange(module.patch_size - 1, module.frame_count, module.frame_stride)
    mask = ast.mask_frames(last_frames.astype(np.int32), length)[:, None]
    summaries = []
    for values in outputs.values():
        if values.ndim == 2:
            patches = values[ast.CLASS_TOKEN_COUNT :].reshape(-1, len(mask), module.width)
            summaries.append(summarise(patches.mean(axis=0), mask, pooling))
        else:  # An output for the complete window counts once for each column.
            summary = summarise(values[None], jnp.ones((1, 1), bool), pooling)
            summaries.append(weight_summary(summary, mask.sum(dtype=values.dtype)))
    return concatenate_summaries(summaries)


@functools.cache
def _bind_module(module: Any) -> tuple[streaming.WindowSplitter, streaming.WindowPooler]:
    """Returns the same functions for equal modules, which then share their compiled code."""
    return functools.partial(split_windows, module), functools.partial(pool_window, module)


class AstBackbone(streaming.WindowedBackbone):
    rate_hz = ast.RATE_HZ
    notices = ()
    non_parameter_keys = ("architecture", "class_names")

    def __init__(self, config: ConfigDict, weights: Tree | None = None) -> None:
        self.weights = read_ast(config.weights) if weights is None else weights
        module = Ast(**unpack_json(self.weights["architecture"]))
        frame_count = config.get("frame_count")
        limits = module.patch_size, module.max_frame_count
        require_range("config.backbone.frame_count", frame_count, *limits)
        module = module.clone(frame_count=frame_count or module.max_frame_count)
        self.class_names = unpack_json(self.weights["class_names"])
        self.split_windows, self.pool_window = _bind_module(cast(Hashable, module))
        # One block's attention weights and hidden layer dominate the memory, each in two buffers.
        token_count = module.row_count * module.count_columns(module.frame_count)
        byte_count = 8 * token_count * (module.head_count * token_count + module.hidden_width)
        self.min_sample_count = ast.count_samples(module.frame_count)
        self.bytes_per_sample = 128 + byte_count // self.min_sample_count
        layer_widths = dict.fromkeys([*module.layer_names, "pooled"], module.width)
        if module.class_count:
            layer_widths["logits"] = module.class_count
        super().__init__(module, {"params": self.weights["params"]}, layer_widths)

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        return super().identity | {"frame_count": self.module.frame_count}
