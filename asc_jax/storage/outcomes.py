"""The raw outcomes of a run, from which results, reports and comparisons are computed.

Field names and dict keys are stored in `scores.npz`, except those of `Run` and `ScoredClip`.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np

SAMPLING_COLUMN = "sampling"
"""The column in which `search`, `suggest` and `label` record how a clip was selected."""
RANDOM = "random"
SEARCH, REPRESENTATIVE, UNCERTAIN = BIASED_SAMPLINGS = "search", "representative", "uncertain"

# Caveats that are stored with a run. `upgrade` maps their earlier wordings to these.
SYNTHETIC_NOTICE = "The data is synthetic, so the scores do not apply to real recordings."
OPTIMISTIC_NOTICE = "Validation used the test set, as in the paper, so fold scores are optimistic."
EQUAL_WEIGHTS_NOTICE = "The fused runs share no validation set, so their weights are equal."
NO_TEST_SET_NOTICE = (
    "Accuracy was not measured by cross-validation, because the training data has too few groups "
    "(recordings or sites). The model was trained on all of its clips."
)


def get_sampling(columns: Iterable[tuple[str, str]]) -> str:
    """Returns the cell of `SAMPLING_COLUMN`, in any case, among a clip's `columns`, or a blank."""
    return next((cell for name, cell in columns if name.casefold() == SAMPLING_COLUMN), "")


class ScoredClip(NamedTuple):
    """A clip for which a run has scores. It is stored by position, so field order is fixed.

    Attributes:
      name: The clip's name in its data set.
      label: Its class, or None in an unlabelled evaluation set.
      group: Clips of one group are never in different splits.
      digest: Hash of the audio file and the time range.
      device: The recording device, if known.
      start_s: Start within the file, or None for its beginning.
      end_s: End within the file, or None for its end.
      has_seen_group: In an evaluation set, whether the model was trained on this clip's group.
      path: Absolute path of the audio file, if known.
      origin: Where the clip is listed, such as "clips.csv, line 41".
      columns: `(column, value)` pairs of the other non-blank cells in its table row.
    """

    name: str
    label: str | None
    group: str
    digest: str
    device: str | None = None
    start_s: float | None = None
    end_s: float | None = None
    has_seen_group: bool = False
    path: str | None = None
    origin: str = ""
    columns: tuple[tuple[str, str], ...] = ()

    @property
    def key(self) -> tuple[str, str, str | None]:
        """Identifies this clip across folds."""
        return self.digest, self.name, self.label

    @property
    def has_time_range(self) -> bool:
        """Whether the clip is a segment of its file."""
        return self.start_s is not None or self.end_s is not None


class Scores(NamedTuple):
    """One model's predictions for a set of clips. The class axis follows `Run.classes`.

    Attributes:
      clips: The clips, in row order.
      members: `[members, clips, classes]` probabilities of each ensemble member.
      probabilities: `[clips, classes]` fused probabilities.
      predicted: `[clips]` class indices: the argmax of `probabilities`, except for a majority vote.
    """

    clips: tuple[ScoredClip, ...]
    members: np.ndarray
    probabilities: np.ndarray
    predicted: np.ndarray


class EpochMetrics(TypedDict, total=False):
    """A row of `metrics.jsonl`: one member in one epoch. A system may add other keys.

    Attributes:
      phase: "tuning" for the fit with a validation set, or "refit".
      member: Name of the ensemble member.
      epoch: Epoch number, from 1.
      rate: Learning rate.
      loss: Mean training loss.
      tuning_loss: Loss on the validation set.
      tuning_accuracy: Accuracy on the validation set.
      duplication: For each class, the fraction of its training data that is duplicated.
    """

    phase: str
    member: str
    epoch: int
    rate: float
    loss: float
    tuning_loss: float
    tuning_accuracy: float
    duplication: list[float]


class FoldOutcome(NamedTuple):
    """The scores and the training history of one fold.

    Attributes:
      number: Fold number, from 1.
      member_names: Names along the first axis of `Scores.members`.
      test: Scores on the test set.
      tuning: Scores on the validation set, or None when a saved model is evaluated.
      evaluation: This fold's scores on the held-out evaluation set, if there is one.
      training_digest: Hash of the set of training clips, for comparing the splits of two runs.
      history: Metrics of each epoch.
      chosen: Hyperparameters selected on the validation set.
      details: System-specific diagnostics, as JSON values.
    """

    number: int
    member_names: tuple[str, ...]
    test: Scores
    tuning: Scores | None
    evaluation: Scores | None
    training_digest: str
    history: list[EpochMetrics]
    chosen: dict[str, Any]
    details: dict[str, Any]


class Complexity(TypedDict):
    """The size and cost of one fold's model, excluding its front end.

    Attributes:
      parameters: Parameter count.
      parameter_bytes: Size of the parameters as stored.
      macs_per_second: Multiply-accumulates per second of audio, or None if it cannot be traced.
    """

    parameters: int
    parameter_bytes: int
    macs_per_second: int | None


class DatasetMetadata(TypedDict):
    """Describes a run's data set. The last three keys are not in `results.json`.

    Attributes:
      layout: Description of the data set's layout.
      grouping: Description of how clips were grouped.
      folding: Description of how folds were assigned, or "none".
      synthetic: Whether any of the audio is synthetic.
      notices: Caveats that every output must include.
      warnings: Problems in the data that did not prevent training.
      left_out: A message for each excluded clip.
      leakage_warnings: The `warnings` about overlap between training and test sets.
      is_tau: Whether it is a TAU data set, whose devices "s1", "s2", ... are simulated.
      training_devices: Recording devices seen in training, by fold. "0" is a fit on all clips.
    """

    layout: str
    grouping: str
    folding: str
    synthetic: bool
    notices: list[str]
    warnings: list[str]
    left_out: list[str]
    leakage_warnings: NotRequired[list[str]]
    is_tau: NotRequired[bool]
    training_devices: NotRequired[dict[str, list[str]]]


class RunMetadata(DatasetMetadata):
    """Describes a run, in addition to the keys of `DatasetMetadata`.

    Attributes:
      name: The config's name.
      optimistic: Whether model selection used the test set.
      member_kind: What an ensemble member is, such as "channel", "layer" or "run".
      seconds: Wall time of the run.
      model_bytes: Size of the saved model's arrays.
      seconds_per_clip: Inference time, from file to prediction.
      complexity: Size and cost of one fold's model.
      saved_folds: Numbers of the folds in the saved model.
      identity: The config, and hashes of the code and the data, that training used.
    """

    name: str
    optimistic: bool
    member_kind: str
    seconds: NotRequired[float | None]
    model_bytes: NotRequired[int]
    seconds_per_clip: NotRequired[float | None]
    complexity: NotRequired[Complexity]
    saved_folds: NotRequired[list[int]]
    identity: NotRequired[dict[str, Any]]


class Run(NamedTuple):
    """The contents of a run's `scores.npz`.

    Attributes:
      config: The config, as in `config.json`.
      classes: Class names, in the order of every class axis.
      folds: The outcome of each fold.
      evaluation: The saved model's scores on the held-out evaluation set, without `members`.
      metadata: Descriptions of the run and its data set.
    """

    config: dict[str, Any]
    classes: tuple[str, ...]
    folds: tuple[FoldOutcome, ...]
    evaluation: Scores | None
    metadata: RunMetadata
