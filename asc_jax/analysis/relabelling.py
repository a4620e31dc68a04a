"""Rescores the stored predictions of runs against newer labels, so that they can be compared."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from asc_jax.analysis.comparison import require_measured_accuracy
from asc_jax.data.corpus import FILE_DIGEST_LENGTH, Clip, DataOptions, format_names
from asc_jax.data.loading import load_corpus
from asc_jax.data.sources.merging import LabelMap, map_label, parse_label_map
from asc_jax.errors import UserError
from asc_jax.storage import commit, runs
from asc_jax.storage.files import to_local_path
from asc_jax.storage.outcomes import FoldOutcome, Run, ScoredClip, Scores

type _AudioKey = tuple[str, float, float]
type _PredictionIndex = dict[_AudioKey, tuple[Scores, int]]  # a clip's scores, and its row in them

_DEFAULT_OPTIONS = DataOptions()


def relabel_runs(
    runs_by_name: Mapping[str, Run], labels: Path | str, options: DataOptions = _DEFAULT_OPTIONS
) -> dict[str, Run]:
    """Applies newer labels to all runs, and restricts them to the clips that all of them tested.

    No model is run. The runs may differ in labels, classes, clips and folds, because each stored
    test prediction comes from a model that was not trained on that clip.

    Args:
      runs_by_name: Runs from `read_run`. The last one supplies the folds and groups, and the label
        of each clip that `labels` lacks.
      labels: The directory of a run, or a data set such as an edited `review.tsv`.
      options: How to read a data set. Its `label_map` also maps the runs' predictions, and
        defaults to that of the run in `labels`.

    Returns:
      Runs for `compare_runs`, without their members' and validation scores.

    Raises:
      UserError: If the runs have no test clip in common, or `labels` has none of these clips.
    """
    require_measured_accuracy(runs_by_name)
    source_clips, label_map = _read_labels(str(labels), options)
    new_labels = _LabelLookup(source_clips, label_map)
    reference = list(runs_by_name.values())[-1]
    indices = {
        name: _index_predictions(fold.test for fold in run.folds)
        for name, run in runs_by_name.items()
    }
    fold_clips = {
        fold.number: clips
        for fold in reference.folds
        if (clips := new_labels.relabel_clips(fold.test.clips, indices.values()))
    }
    test_clips = [clip for clips in fold_clips.values() for clip in clips]
    if not test_clips:
        raise UserError(
            f"{format_names(runs_by_name)} have no labelled test clip in common. "
            "Evaluate each model on the same new clips, and compare those evaluations."
        )
    if not any(map(new_labels.find_label, test_clips)):
        raise UserError(
            f"--labels is {labels}, which has none of the runs' test clips. Pass labels for the "
            "same audio and time ranges."
        )
    evaluation_indices = {
        name: _index_predictions([run.evaluation] if run.evaluation else [])
        for name, run in runs_by_name.items()
    }
    evaluation_clips = new_labels.relabel_clips(
        reference.evaluation.clips if reference.evaluation else (), evaluation_indices.values()
    )
    true_classes = {str(clip.label) for clip in (*test_clips, *evaluation_clips)}
    class_names = {
        name: [map_label(label, label_map) or label for label in run.classes]
        for name, run in runs_by_name.items()
    }
    classes = tuple(sorted(true_classes.union(*class_names.values())))

    relabelled_runs, titles = {}, _choose_titles(runs_by_name)
    for name, run in runs_by_name.items():
        columns, folds = [classes.index(label) for label in class_names[name]], []
        for number, clips in fold_clips.items():
            # A clip that is in several test sets takes its prediction from the same fold.
            fold_index = _index_predictions(
                fold.test for fold in run.folds if fold.number == number
            )
            scores = _select_scores(clips, indices[name] | fold_index, columns, len(classes))
            folds.append(FoldOutcome(number, (), scores, None, None, "", [], {}, {}))
        evaluation = None
        if evaluation_clips:
            index = evaluation_indices[name]
            evaluation = _select_scores(evaluation_clips, index, columns, len(classes))
        metadata = run.metadata.copy()
        metadata["name"] = titles[name]
        metadata["notices"] = [
            *metadata["notices"],
            f"The scores use the labels of {labels}. Labels that were corrected after seeing a "
            "run's predictions favour that run.",
            *_describe_changes(run, test_clips, set(class_names[name]), true_classes),
        ]
        if not _has_same_folds(run, fold_clips):
            metadata["training_devices"] = {}
            metadata["notices"].append(
                "It was trained with other folds than the last run, which adds to the difference."
            )
        relabelled_runs[name] = Run(run.config, classes, tuple(folds), evaluation, metadata)
    return relabelled_runs


class _LabelLookup:
    """Looks labels up by audio content and time range."""

    def __init__(self, clips: Sequence[Clip | ScoredClip], label_map: LabelMap) -> None:
        self._label_map = label_map
        self._labels_by_audio = {_get_audio_key(clip): clip.label for clip in clips}
        # Identical files may have different labels.
        self._labels_by_name = {(_get_audio_key(clip), clip.name): clip.label for clip in clips}

    def find_label(self, clip: ScoredClip) -> str | None:
        key = _get_audio_key(clip)
        return self._labels_by_name.get((key, clip.name)) or self._labels_by_audio.get(key)

    def relabel_clips(
        self, clips: Iterable[ScoredClip], indices: Iterable[_PredictionIndex]
    ) -> list[ScoredClip]:
        """Returns the `clips` that are in all `indices` and not excluded, with their new labels."""
        return [
            clip._replace(label=label)
            for clip in clips
            if all(_get_audio_key(clip) in index for index in indices)
            and (label := self.find_label(clip) or map_label(clip.label or "", self._label_map))
        ]


def _read_labels(source: str, options: DataOptions) -> tuple[list[Clip | ScoredClip], LabelMap]:
    """Returns the labelled clips of a run or a data set, and the label map that applies."""
    directory = to_local_path(source)
    label_map = parse_label_map(options.label_map)
    if not (commit.get_readable_directory(directory) / runs.SCORES_FILE).is_file():
        return list(load_corpus(source, options, scoring_only=True).clips), label_map
    run = runs.read_run(directory)
    clips: list[Clip | ScoredClip] = [
        clip._replace(label=map_label(clip.label, label_map))
        for clip in runs.list_scored_clips(run)
        if clip.label
    ]
    run_label_map = parse_label_map(runs.get_data_section(run.config).get("label_map", ""))
    composed_map = {key: map_label(label, label_map) for key, label in run_label_map.items()}
    return clips, {**label_map, **composed_map}


def _get_audio_key(clip: Clip | ScoredClip) -> _AudioKey:
    """Unlike the digest of a segment, this tolerates the rounding of times in `review.tsv`."""
    if len(clip.digest) <= FILE_DIGEST_LENGTH:
        return clip.digest, 0, 0
    times_s = round(clip.start_s or 0, 6), round(clip.end_s or 0, 6)
    return clip.digest[:FILE_DIGEST_LENGTH], *times_s


def _index_predictions(score_sets: Iterable[Scores]) -> _PredictionIndex:
    return {
        _get_audio_key(clip): (scores, row)
        for scores in score_sets
        for row, clip in enumerate(scores.clips)
    }


def _select_scores(
    clips: Sequence[ScoredClip], index: _PredictionIndex, columns: Sequence[int], class_count: int
) -> Scores:
    """Returns the predictions for `clips`, with the run's class `i` added to `columns[i]`."""
    locations = [index[_get_audio_key(clip)] for clip in clips]
    old_probabilities = np.stack([scores.probabilities[row] for scores, row in locations])
    probabilities = old_probabilities @ np.eye(class_count, dtype=np.float32)[list(columns)]
    predictions = np.array([columns[scores.predicted[row]] for scores, row in locations])
    return Scores(tuple(clips), probabilities[None][:0], probabilities, predictions)


def _has_same_folds(run: Run, fold_clips: Mapping[int, Sequence[ScoredClip]]) -> bool:
    keys = {(fold.number, _get_audio_key(clip)) for fold in run.folds for clip in fold.test.clips}
    return keys.issuperset(
        (number, _get_audio_key(clip)) for number, clips in fold_clips.items() for clip in clips
    )


def _choose_titles(runs_by_name: Mapping[str, Run]) -> dict[str, str]:
    """Names the runs so that those with different training data do not count as seeds."""
    digests = {
        name: tuple(fold.training_digest for fold in run.folds)
        for name, run in runs_by_name.items()
    }
    first_names = {digest: name for name, digest in reversed(digests.items())}
    return {
        name: run.metadata["name"] + f" [{first_names[digests[name]]}]" * (len(first_names) > 1)
        for name, run in runs_by_name.items()
    }


def _describe_changes(
    run: Run, test_clips: Sequence[ScoredClip], run_classes: set[str], true_classes: set[str]
) -> list[str]:
    """Returns notices about the labels, clips and classes in which `run` differs."""
    new_labels = {(_get_audio_key(clip), clip.label) for clip in test_clips}
    test_keys = {key for key, _ in new_labels}
    old_labels = {
        (_get_audio_key(clip), clip.label) for fold in run.folds for clip in fold.test.clips
    }
    notices = []
    if changed_count := sum(key in test_keys for key, _ in old_labels - new_labels):
        notices.append(f"{changed_count:,} of {len(test_keys):,} test labels changed.")
    if omitted_count := len({key for key, _ in old_labels} - test_keys):
        notices.append(f"Test clips omitted, as excluded or not in every run: {omitted_count:,}.")
    if names := format_names(sorted(true_classes - run_classes)):
        notices.append(f"It cannot predict {names}.")
    if names := format_names(sorted(run_classes - true_classes)):
        notices.append(
            f"No test clip is {names}, so those predictions count as errors. If classes were "
            "merged, pass --config.data.label_map=OLD=NEW."
        )
    return notices
