"""Knowledge distillation: trains a student on the predictions of a finished run, the teacher."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from itertools import chain, compress

import numpy as np
from ml_collections import ConfigDict

from asc_jax.data.corpus import Clip, Corpus, format_names
from asc_jax.data.leakage import AudioSignatures, collect_signatures, find_leakage
from asc_jax.data.loading import load_unlabelled
from asc_jax.data.mixing import make_mixed_clips, split_clips
from asc_jax.errors import UserError
from asc_jax.experiment.protocol import RunContext, Split
from asc_jax.experiment.source_runs import EMPTY_CORPUS, SourceRun
from asc_jax.inference.ensemble import EnsembleInput, build_ensemble
from asc_jax.progress import track_progress
from asc_jax.storage import files
from asc_jax.storage.models import SavedModel
from asc_jax.storage.store import Store
from asc_jax.systems import extraction
from asc_jax.systems.contract import System, Taught

# Of a mixed clip or an unlabelled segment, so that its target is valid for any window in it.
_MAX_SEGMENT_S = 5.0


class Teacher(SourceRun):
    """The run that `config.teacher` names, with the student's unlabelled audio."""

    role = "teacher"
    unlabelled_corpus = EMPTY_CORPUS

    @property
    def digest(self) -> str:
        """A hash of everything that affects the teacher's targets."""
        clips = [(clip.digest, clip.group) for clip in self.unlabelled_corpus.clips]
        return files.hash_json([super().digest, clips])

    def extend_context(self, context: RunContext, split: Split, checkpoints: Store) -> RunContext:
        # The mixed clips are specific to this fold, so their cache is deleted with its checkpoints.
        fold_cache = Store(checkpoints.directory / "teacher")
        callback = functools.partial(_compute_targets, self, context.system, split, fold_cache)
        return context._replace(compute_targets=callback)

    def collect_inherited_signatures(self, split: Split) -> list[AudioSignatures]:
        signatures = super().collect_inherited_signatures(split)
        if unlabelled_clips := self.select_unlabelled_clips(split.test):
            signatures.append(collect_signatures(unlabelled_clips))
        return signatures

    def select_unlabelled_clips(self, held_out_clips: Sequence[Clip]) -> list[Clip]:
        """Excludes files, audio and groups that occur in `held_out_clips` or the evaluation set."""
        if not (corpus := self.unlabelled_corpus).clips:
            return []
        signatures = collect_signatures([*held_out_clips, *self.evaluation.clips])
        leakage = find_leakage(signatures, corpus, self.options, match_directories=True)
        return list(compress(corpus.clips, ~np.any(leakage, axis=0)))

    def generate_warnings(self, splits: Sequence[Split]) -> Iterator[str]:
        """Yields warnings about the unlabelled audio."""
        corpus = self.unlabelled_corpus
        for message in corpus.warnings + corpus.skipped_files:
            yield f"In the unlabelled audio: {message}"
        for split in splits:
            usable_digests = {clip.digest for clip in self.select_unlabelled_clips(split.test)}
            if names := [clip.name for clip in corpus.clips if clip.digest not in usable_digests]:
                yield (
                    f"{split.title} excludes {len(names):,} of the {len(corpus.clips):,} "
                    "unlabelled clips, which share a group or audio with test clips: "
                    f"{format_names(names)}."
                )


def load_teacher(
    config: ConfigDict,
    classes: Sequence[str],
    corpus: Corpus = EMPTY_CORPUS,
    evaluation: Corpus | None = None,
) -> Teacher | None:
    """Loads the run that `config.teacher` names. Returns None if that key is absent or empty."""
    if not (name := config.get("teacher")):
        return None
    teacher = Teacher(name, config, corpus, evaluation)
    model = teacher.saved_model
    if missing_classes := [label for label in classes if label not in model.classes]:
        raise UserError(
            f"the teacher {name} lacks the classes {format_names(missing_classes)}. "
            f"Its classes are {format_names(model.classes, 20)}."
        )
    if source := config.get("distil", {}).get("unlabelled"):
        teacher.unlabelled_corpus = load_unlabelled(source, teacher.options)
    return teacher


def _compute_targets(
    teacher: Teacher,
    student: System,
    split: Split,
    fold_cache: Store,
    classes: Sequence[str],
    is_refit: bool,
) -> Taught:
    """Returns the targets of the refit, or of the first fit, which excludes the validation set."""
    clips = (is_refit and split.refit) or split.training
    segment_s = min(_MAX_SEGMENT_S, float(np.median([clip.duration_s for clip in split.training])))
    first_fit_clips = teacher.select_unlabelled_clips(split.test + split.validation)
    unlabelled_clips = teacher.select_unlabelled_clips(split.test) if is_refit else first_fit_clips
    segments = split_clips(unlabelled_clips, segment_s)
    # Both fits share the mixed clips, because the teacher's features of them dominate the cost.
    mixed_clips = make_mixed_clips(
        split.training + first_fit_clips,
        student.config.get("distil", {}).get("mixtures", 0),
        duration_s=segment_s,
        rate_hz=student.rate_hz,
        seed=[student.config.seed, split.fold_number],
    )

    def query_teacher() -> files.Tree:
        model, fold_numbers = teacher.select_model(split, is_refit, fold_cache)
        probabilities = _predict_probabilities(
            model, fold_numbers, clips, segments, mixed_clips, fold_cache
        )
        columns = [model.classes.index(name) for name in classes]
        probabilities = probabilities[:, columns] + np.float32(1e-30)
        return {"probabilities": probabilities / probabilities.sum(axis=1, keepdims=True)}

    targets = fold_cache.stage("probabilities", is_refit, query_teacher)["probabilities"]
    extra_features = extraction.ClipFeatures(student, segments + mixed_clips, fold_cache)
    extra_features.fill_cache()
    return Taught(targets[: len(clips)], extra_features, targets[len(clips) :])


def _predict_probabilities(
    model: SavedModel,
    fold_numbers: Sequence[int],
    labelled_clips: Sequence[Clip],
    unlabelled_segments: Sequence[Clip],
    mixed_clips: Sequence[Clip],
    fold_cache: Store,
) -> np.ndarray:
    """Returns the probabilities of the three sets of clips in order, `[clips, classes]`."""
    ensemble, stack = build_ensemble(model), contextlib.ExitStack()

    # The teacher's run has cached the labelled clips, and the folds share the unlabelled audio.
    def open_shared_cache(system: System) -> Store:
        return stack.enter_context(extraction.open_shared_cache(system.config))

    def score_inputs(inputs: Iterator[EnsembleInput], clip_count: int) -> np.ndarray:
        inputs = track_progress(inputs, "teacher", total=clip_count)
        return ensemble.score_clips(inputs, fold_numbers).probabilities

    with stack:
        inputs = ensemble.load_cached_inputs(labelled_clips, open_shared_cache)
        probabilities = score_inputs(inputs, len(labelled_clips))
        if not (extra_count := len(unlabelled_segments) + len(mixed_clips)):
            return probabilities
        inputs = chain(
            ensemble.load_cached_inputs(unlabelled_segments, open_shared_cache),
            ensemble.load_cached_inputs(mixed_clips, lambda system: fold_cache),
        )
        return np.concatenate([probabilities, score_inputs(inputs, extra_count)])
