"""Hyperparameters of Systems 1 to 4 that scale with the amount of training audio."""

import math
from typing import NamedTuple

# From these sizes on, every value is the paper's. A DCASE 2017 fold is slightly larger.
PAPER_FRAME_COUNT = 3_072_000
PAPER_CLIP_COUNT = 3000


class ScaledHyperparameters(NamedTuple):
    """The values for config keys that are None. The field names are keys in `results.json`."""

    components: int  # ubm.components
    rank: int  # ivector.rank
    variance_floor: float  # ubm.variance_floor
    rate: float  # train.rate
    ivector_noise: float  # train.ivector_noise
    frame_noise: float  # train.frame_noise


def choose(frame_count: int, clip_count: int) -> ScaledHyperparameters:
    """Returns the hyperparameters for a development set of this size."""
    # The largest power of two, from 8 to 1,024, that leaves 3,000 frames per component.
    component_count = 2 ** math.floor(math.log2(min(max(frame_count / 3000, 8), 1024)))
    # The paper's rank of 200, scaled by the square root of the fraction of its frames, in tens.
    rank = 10 * max(1, round(20 * math.sqrt(min(frame_count / PAPER_FRAME_COUNT, 1))))
    # A network memorises the i-vectors of a few clips, so a small set gets input noise, a higher
    # variance floor and a higher learning rate. `regularisation` is 0 at the paper's size, and 1
    # at 1/16 of its frames or 1/8 of its clips.
    log_size_ratio = max(
        math.log(PAPER_FRAME_COUNT / frame_count, 16), math.log(PAPER_CLIP_COUNT / clip_count, 8)
    )
    regularisation = round(min(max(log_size_ratio, 0), 1), 2)
    return ScaledHyperparameters(
        components=component_count,
        rank=max(2, min(rank, clip_count // 4)),
        variance_floor=round(0.001 * 100**regularisation, 4),
        rate=round(0.01 * 5**regularisation, 4),
        ivector_noise=float(regularisation),
        frame_noise=regularisation / 2,
    )
