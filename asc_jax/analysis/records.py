"""Schemas of `results.json`, `comparison.json`, `choice.json` and `robustness.json`.

The keys are released and are documented in `docs/runs.md`. An unavailable metric is None.
"""

from typing import Any, Literal, NotRequired, TypedDict

from asc_jax.storage.outcomes import Complexity, DatasetMetadata

ConfidenceInterval = list[float] | None


class SubsetMetrics(TypedDict):
    """Metrics of a subset of the test clips, such as the clips of one device.

    Attributes:
      accuracy: The fraction of correct predictions.
      accuracy_interval: Its 95% confidence interval, or None for a single group.
      log_loss: The mean negative log probability of the true class.
      clips: The number of clips.
    """

    accuracy: float
    accuracy_interval: ConfidenceInterval
    log_loss: float
    clips: int


class SummaryMetrics(TypedDict):
    """The main metrics, as means over folds. Each is None without labels.

    Attributes:
      accuracy: The fraction of correct predictions.
      macro_accuracy: The mean recall over classes.
      log_loss: The mean negative log probability of the true class.
      accuracy_interval: The 95% confidence interval of `accuracy`, or None for a single group.
    """

    accuracy: float | None
    macro_accuracy: float | None
    log_loss: float | None
    accuracy_interval: ConfidenceInterval


class Metrics(SummaryMetrics):
    """Metrics common to a run, a fold and an evaluation set.

    Attributes:
      calibration_error: The expected calibration error.
      groups: The number of groups with labelled clips.
      clips: The number of clips.
      class_accuracy: Recall by class name.
      devices: Metrics by recording device.
      device_kinds: Metrics by device type, such as "seen" and "unseen". Empty for a fold.
      columns: Metrics by metadata column and value. Empty for a fold.
      heard_clips: The number of clips whose group was seen in training.
      unheard_groups: Metrics of the remaining clips, if there are both seen and unseen groups.
    """

    calibration_error: float | None
    groups: int | None
    clips: int
    class_accuracy: dict[str, float]
    devices: dict[str, SubsetMetrics]
    device_kinds: dict[str, SubsetMetrics]
    columns: dict[str, dict[str, SubsetMetrics]]
    heard_clips: int
    unheard_groups: SubsetMetrics | None


class MemberAccuracies(TypedDict):
    """Accuracies within an ensemble.

    Attributes:
      members: The accuracy of each member, by name.
      fusion_rules: The accuracy of the ensemble under the rules "sum" and "vote".
    """

    members: dict[str, float]
    fusion_rules: dict[str, float]


class ResourceUsage(TypedDict):
    """The time and size of a run and its model.

    Attributes:
      seconds: The wall-clock time of the run.
      model_bytes: The size of the saved model's arrays.
      seconds_per_clip: The saved model's prediction time, including decoding.
      complexity: Parameter and MAC counts of one fold's model. None in runs of format 1.
    """

    seconds: float | None
    model_bytes: float | None
    seconds_per_clip: float | None
    complexity: Complexity | None


class FoldMetrics(Metrics, MemberAccuracies):
    """The metrics of one fold's model.

    Attributes:
      fold: The fold number, from 1.
    """

    fold: int


class FoldResults(FoldMetrics):
    """The test metrics and the selected hyperparameters of one fold.

    Attributes:
      classes: Class names, in the order of the class axis.
      tuning_accuracy: Accuracy on the validation set.
      mel_to_ivector_ratio: Ratio of the mean absolute first-layer weights of the two input types.
      chosen: The hyperparameters that were selected from the data.
      fusion: The fusion weights and temperature, if they were learned.
    """

    classes: list[str]
    tuning_accuracy: float | None
    mel_to_ivector_ratio: float | None
    chosen: dict[str, Any]
    fusion: dict[str, Any] | None


class EvaluationResults(Metrics, MemberAccuracies):
    """The metrics of the saved model on the evaluation set.

    Attributes:
      predicted: The number of predictions of each class.
      folds: The metrics of each fold's model on the same clips.
    """

    predicted: dict[str, int]
    folds: list[FoldMetrics]


class Results(Metrics, MemberAccuracies, ResourceUsage, DatasetMetadata):
    """The contents of `results.json`. Metrics are means over the folds' test sets.

    The inherited keys include `accuracy`, `accuracy_interval` (its 95% confidence interval),
    `macro_accuracy`, `log_loss` and `class_accuracy` (recall by class).

    Attributes:
      name: The config's name.
      classes: Class names, in the order of the class axis.
      member_kind: The type of an ensemble member, such as "channel", "layer" or "run".
      fusion_rule: "sum", "vote" or "learned".
      tuning_accuracy: Accuracy on the validation sets.
      mel_to_ivector_ratio: Ratio of the mean absolute first-layer weights of the two input types.
      folds: The results of each fold.
      evaluation: The saved model's results on the evaluation set, if there is one.
      optimistic: Whether the test sets were also used as validation sets.
    """

    name: str
    classes: list[str]
    member_kind: str
    fusion_rule: str
    tuning_accuracy: float | None
    mel_to_ivector_ratio: float | None
    folds: list[FoldResults]
    evaluation: EvaluationResults | None
    optimistic: bool


class SeedAverages(SummaryMetrics, MemberAccuracies):
    """Metrics averaged over seeds.

    Attributes:
      seed_accuracies: The accuracy of each seed.
      seed_deviation: Their sample standard deviation, or None for one seed.
    """

    seed_accuracies: list[float]
    seed_deviation: float | None


class SeedStatistics(TypedDict):
    """One metric over the seeds of a system.

    Attributes:
      mean: The mean.
      std: The sample standard deviation, or None for one seed.
    """

    mean: float
    std: float | None


class ComparedSystem(SeedAverages, ResourceUsage):
    """One row of a comparison: the runs that differ only in the seed. Metrics are their means.

    Attributes:
      name: The config's name, with the hyperparameters that distinguish it.
      runs: The names of its runs.
      seeds: The seed of each run.
      settings: Its hyperparameters, by dotted key.
      member_kind: The type of an ensemble member, such as "channel", "layer" or "run".
      fusion_rule: "sum", "vote" or "learned".
      synthetic: Whether the data is synthetic.
      optimistic: Whether the test sets were also used as validation sets.
      notices: Caveats that apply to its runs.
      device_kinds: Test accuracy by device type.
      evaluation: Its metrics on the evaluation set, if there is a labelled one.
      seed_statistics: By metric name, such as "accuracy" or "validation_log_loss".
      published: The accuracy that a paper reports.
      grid_values: In a sweep, its values of the grid's keys.
      is_best_on_validation: In a sweep, whether the validation sets select it.
    """

    name: str
    runs: list[str]
    seeds: list[int | None]
    settings: dict[str, Any]
    member_kind: str
    fusion_rule: str
    synthetic: bool
    optimistic: bool
    notices: list[str]
    device_kinds: dict[str, float]
    evaluation: SeedAverages | None
    seed_statistics: dict[str, SeedStatistics]
    published: NotRequired[str | None]
    grid_values: NotRequired[dict[str, Any]]
    is_best_on_validation: NotRequired[bool]


class PairedDifference(TypedDict):
    """The metrics of one system minus those of another, paired by clip.

    Attributes:
      system: The name of the compared system.
      reference: The name of the system whose metrics are subtracted.
      accuracy: The difference in accuracy.
      accuracy_interval: Its 95% confidence interval.
      log_loss: The difference in log loss.
      log_loss_interval: Its 95% confidence interval.
      verdict: "better" or "worse" if `accuracy_interval` excludes zero, and otherwise "unclear".
    """

    system: str
    reference: str
    accuracy: float
    accuracy_interval: ConfidenceInterval
    log_loss: float
    log_loss_interval: ConfidenceInterval
    verdict: Literal["better", "worse", "unclear"]


class Comparison(TypedDict):
    """The contents of `comparison.json`.

    Attributes:
      classes: Class names, in the order of the class axis.
      clips: The number of test clips.
      groups: The number of their groups.
      layout: The type of the data set.
      grouping: How its clips were grouped.
      folds: The number of folds.
      notices: Caveats that apply to the runs.
      systems: One row per system, in the order of the runs.
      differences: The paired difference on the test sets, for every two systems.
      evaluation_differences: The same on the evaluation set.
      choice: In a sweep, the selection on the validation sets, or None if none is possible.
    """

    classes: list[str]
    clips: int
    groups: int | None
    layout: str
    grouping: str
    folds: int
    notices: list[str]
    systems: list[ComparedSystem]
    differences: list[PairedDifference]
    evaluation_differences: list[PairedDifference]
    choice: NotRequired[Choice | None]


class Candidate(TypedDict):
    """The validation metrics of one system of a hyperparameter sweep.

    Attributes:
      name: The system's name, with the hyperparameters that distinguish it.
      runs: Its runs, one per seed, best first.
      tuning_accuracy: Validation accuracy, averaged over folds and seeds.
      tuning_interval: Its 95% confidence interval.
      tuning_log_loss: Validation log loss.
      tuning_difference: The paired difference from the best system, or None for that system.
      complexity: Parameter and MAC counts of its largest model.
    """

    name: str
    runs: list[str]
    tuning_accuracy: float
    tuning_interval: ConfidenceInterval
    tuning_log_loss: float
    tuning_difference: PairedDifference | None
    complexity: Complexity | None


class FoldChoice(TypedDict):
    """The run selected on one fold's validation set.

    Attributes:
      fold: The fold number, from 1.
      system: The name of the selected system.
      run: The name of the selected run.
      tuning: Its metrics on the fold's validation set.
      scored: Its metrics on the fold's test set.
    """

    fold: int
    system: str
    run: str
    tuning: SubsetMetrics
    scored: SubsetMetrics


class Choice(TypedDict):
    """The result of model selection: the contents of `choice.json`.

    Attributes:
      by: The selection criterion, "accuracy" or "log_loss".
      system: The best system over the validation sets of all folds.
      run: The key of the best run (seed) of `system`.
      ranking: The validation metrics of every system, best first.
      folds: The run that each fold selects on its validation set.
      scored: Test metrics of those per-fold selections, which are free of test-set leakage.
      evaluation: Metrics of `run` on the evaluation set, if there is one.
      notices: Caveats that apply to the runs.
    """

    by: str
    system: str
    run: str
    ranking: list[Candidate]
    folds: list[FoldChoice]
    scored: Metrics
    evaluation: Metrics | None
    notices: list[str]


class ConditionMetrics(TypedDict):
    """The test metrics under one perturbation.

    Attributes:
      kind: The type of perturbation, such as "gain".
      name: The perturbation and its strength.
      accuracy: The fraction of correct predictions.
      accuracy_interval: Its 95% confidence interval.
      log_loss: The mean negative log probability of the true class.
      confidence: The mean maximum probability.
      same_label: The fraction of predictions that equal those for unperturbed audio.
      difference: `accuracy` minus the accuracy on unperturbed audio.
      difference_interval: Its 95% confidence interval.
    """

    kind: str
    name: str
    accuracy: float
    accuracy_interval: ConfidenceInterval
    log_loss: float
    confidence: float
    same_label: float
    difference: float
    difference_interval: ConfidenceInterval


class Robustness(TypedDict):
    """The contents of `robustness.json`. The first condition is the unperturbed audio."""

    clips: int
    notices: list[str]
    conditions: list[ConditionMetrics]
