from . import models as models, runs as runs, weights as weights
from .hub_checkpoints import read_whisper as read_whisper
from .labels import write_labels as write_labels
from .models import FoldModel as FoldModel
from .outcomes import (
    Complexity as Complexity,
    EpochMetrics as EpochMetrics,
    FoldOutcome as FoldOutcome,
    Run as Run,
    RunMetadata as RunMetadata,
    ScoredClip as ScoredClip,
    Scores as Scores,
)
from .runs import read_run as read_run
from .store import Store as Store
from .weights import read_soundnet as read_soundnet
