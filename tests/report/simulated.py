"""Builds runs with random scores and the structure of the real systems' runs, without training."""

import contextlib
from unittest import mock

import numpy as np

from asc_jax.analysis.results import get_label_indices
from asc_jax.report import comparison, figures
from asc_jax.storage.outcomes import FoldOutcome, Run, ScoredClip, Scores

CHANNELS = ("left", "right", "mean")
LAYERS = tuple(
    "pool1 p-conv2 conv2 pool2 p-conv3 conv3 p-conv4 conv4 p-conv5 conv5 pool5 "  # noqa: SIM905
    "p-conv6 conv6 p-conv7 conv7".split()
)
SPECIAL_LABELS = ("$x_$", "<b>x</b>", "=1+1", "_quiet", "cafe/restaurant", "公園")


def make_clips(prefix, clip_count, classes, *, has_labels=True):
    return tuple(
        ScoredClip(
            f"audio/{prefix}-{index}.wav",
            classes[index // 2 % len(classes)] if has_labels else None,
            f"{prefix}-site{index // 2}",
            f"digest-{prefix}-{index}",
            "abc"[index % 3],
        )
        for index in range(clip_count)
    )


def make_scores(rng, clips, classes, member_count, margin):
    """Returns scores from Gaussian logits, with about `margin` added to the true class's logit."""
    labels = [classes.index(clip.label) if clip.label else 0 for clip in clips]
    shape = len(clips), len(classes)
    logits = rng.normal(size=(member_count, *shape)) + rng.normal(size=shape)
    margins = margin * np.linspace(0.7, 1.1, member_count)
    logits[:, np.arange(len(clips)), labels] += margins[:, None]
    scores = (np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)).astype(np.float32)
    return Scores(clips, scores, scores.mean(0), scores.mean(0).argmax(-1))


def make_history(rng, members, classes, epoch_count=6):
    rows = []
    for phase in ("tuning", "refit"):
        for epoch in range(1, epoch_count + 1):
            for member in members:
                row = {"phase": phase, "member": member, "epoch": epoch}
                row |= {"loss": 2 / epoch + rng.random() / 10, "rate": 0.05 / 5 ** (epoch // 4)}
                row["duplication"] = rng.dirichlet(np.full(len(classes), 0.3)).tolist()
                if phase == "tuning":
                    row["tuning_loss"] = 0.6 + 1.5 / epoch + rng.random() / 5
                    row["tuning_accuracy"] = 0.85 - 0.4 / epoch + rng.random() / 20
                rows.append(row)
    return rows


def make_influence_details(rng, members):
    ivector_offset = (np.arange(650) >= 450) / 100
    return {
        "input_influence": {
            member: (0.03 + rng.random(650) / 100 + ivector_offset).tolist() for member in members
        },
        "mel_inputs": 450,
        "mel_to_ivector_ratio": dict.fromkeys(members, 0.8),
    }


def make_run(
    *,
    name="sys3",
    classes=("bus", "park", "tram"),
    members=CHANNELS,
    fold_count=2,
    clip_count=24,
    margin=2.5,
    seed=0,
    evaluation=None,
    config=None,
    metadata=None,
):
    """Returns a run. `evaluation` is None, "labelled" or "unlabelled"."""
    rng = np.random.default_rng(seed)
    has_channel_members = set(members) <= set(CHANNELS)
    evaluation_clips = make_clips("new", clip_count, classes, has_labels=evaluation == "labelled")

    def score_clips(clips):
        return make_scores(rng, clips, classes, len(members), margin)

    outcomes = tuple(
        FoldOutcome(
            number,
            tuple(members),
            score_clips(make_clips(f"fold{number}", clip_count, classes)),
            score_clips(make_clips(f"validation{number}", clip_count // 2, classes)),
            score_clips(evaluation_clips) if evaluation else None,
            f"training-{number}",
            make_history(rng, members, classes) if has_channel_members else [],
            {"components": 64, "degree": dict.fromkeys(members, 3 + number)},
            make_influence_details(rng, members) if has_channel_members else {},
        )
        for number in range(1, fold_count + 1)
    )
    evaluation_scores = score_clips(evaluation_clips)
    return Run(
        {"name": name, "seed": seed, "fusion": {"rule": "sum"}, **(config or {})},
        tuple(classes),
        outcomes,
        evaluation_scores._replace(members=evaluation_scores.members[:0]) if evaluation else None,
        {
            "name": name,
            "layout": "table of clips",
            "grouping": "column 'site'",
            "folding": "given",
            "notices": [],
            "warnings": [],
            "leakage_warnings": [],
            "is_tau": False,
            "left_out": [],
            "synthetic": False,
            "optimistic": False,
            "member_kind": "channel" if has_channel_members else "layer",
            "seconds": 83.0,
            "model_bytes": 12_300_000,
            "seconds_per_clip": 0.021,
            **(metadata or {}),
        },
    )


def set_correct_count(scores, correct_count, confidence=0.8):
    """Returns `scores` in which exactly the first `correct_count` predictions are correct."""
    labels = get_label_indices(scores, ("bus", "park", "tram"))
    predictions = (labels + (np.arange(len(labels)) >= correct_count)) % 3
    probabilities = np.where(np.eye(3, dtype=bool)[predictions], confidence, (1 - confidence) / 2)
    return scores._replace(probabilities=probabilities, predicted=predictions)


def make_candidate(
    name, validation_counts, test_counts=(0, 0), *, confidence=0.8, evaluation_count=0, seed=0
):
    """Returns a two-fold run with these correct counts, of 12 validation and 24 test clips."""
    run = make_run(name=name, evaluation="labelled", seed=seed)
    folds = tuple(
        fold._replace(
            tuning=set_correct_count(fold.tuning, validation_counts[index], confidence),
            test=set_correct_count(fold.test, test_counts[index]),
        )
        for index, fold in enumerate(run.folds)
    )
    return run._replace(folds=folds, evaluation=set_correct_count(run.evaluation, evaluation_count))


def add_columns(run, **cell_functions):
    """Adds metadata columns to the test clips. Each function maps a clip's index to its cell."""

    def update_fold(fold):
        clips = tuple(
            clip._replace(
                columns=tuple((name, cell_functions[name](row)) for name in cell_functions)
            )
            for row, clip in enumerate(fold.test.clips)
        )
        return fold._replace(test=fold.test._replace(clips=clips))

    return run._replace(folds=tuple(map(update_fold, run.folds)))


@contextlib.contextmanager
def skip_figures():
    """Disables the plot functions of `report.figures`, which take most of a report's time."""
    names = {name for name in vars(figures) if name.startswith("plot_")}
    with mock.patch.multiple(figures, **dict.fromkeys(names, mock.DEFAULT)):
        yield


def skip_comparison_figures():
    return mock.patch.multiple(comparison, _plot_accuracies=mock.DEFAULT, _plot_grid=mock.DEFAULT)
