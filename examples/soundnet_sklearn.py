"""Uses a SoundNet layer output as the first step of a scikit-learn pipeline.

    python examples/soundnet_sklearn.py sound8.npy DIR

DIR contains one directory of audio files per class. Each file is treated as a separate recording.
If several come from one recording, pass `groups` and a grouped splitter to `cross_val_score`.
"""

import functools
import sys
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, Normalizer, StandardScaler

from asc_jax.backbones import load_backbone
from asc_jax.configs import backbone
from asc_jax.data.audio import read_blocks


def make_classifier(weights: str, layer_name: str = "conv5") -> Pipeline:
    """Returns a scikit-learn classifier whose samples are the paths of audio files."""
    config = backbone.get_config("soundnet")
    config.weights = weights
    soundnet = load_backbone(config)

    @functools.cache  # SoundNet is frozen, so every split can reuse a file's vector.
    def pool_clip(path: Path) -> np.ndarray:
        return soundnet.pool(read_blocks(path, rate_hz=soundnet.rate_hz), "sum")[layer_name]

    return make_pipeline(
        FunctionTransformer(lambda paths: np.stack([pool_clip(path) for path in paths])),
        Normalizer(),
        StandardScaler(),
        LogisticRegression(max_iter=1000),
    )


def main(weights: str, directory: str) -> None:
    files = sorted(Path(directory).glob("*/[!.]*"))
    paths = [path for path in files if path.suffix.lower() in (".wav", ".flac", ".ogg", ".mp3")]
    labels = [path.parent.name for path in paths]
    scores = cross_val_score(make_classifier(weights), paths, labels, error_score="raise")
    print(f"accuracy {scores.mean():.1%} over {len(scores)} folds of {len(paths)} clips")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
