import numpy as np
from sklearn.metrics import recall_score

from asc_jax.analysis.results import collect_predictions, compute_results
from asc_jax.analysis.review import rank_labels
from asc_jax.report.page import build_overview
from tests.report.simulated import add_columns, make_run


def get_findings_and_actions(run, system_name="scenes"):
    test_scores = [fold.test for fold in run.folds]
    rows = collect_predictions(test_scores, run.classes)
    reviews = rank_labels(test_scores, run.classes)
    findings, recommendations = build_overview(compute_results(run), rows, reviews, system_name)
    return findings, " ".join(recommendation.action for recommendation in recommendations)


def test_overview_reports_accuracy_interval_and_lowest_recall():
    run = make_run(margin=1.5, clip_count=60)
    findings, actions = get_findings_and_actions(run)
    rows = collect_predictions([fold.test for fold in run.folds], run.classes)
    recalls = recall_score(rows.labels, rows.predictions, average=None)
    quoted_class_name = f"“{run.classes[recalls.argmin()]}”"
    assert f"{rows.is_correct.mean():.1%} of the held-out" in findings["Accuracy"]
    assert "33.3%" in findings["Accuracy"]
    lower, upper = compute_results(run)["accuracy_interval"]
    assert f"{100 * lower:.1f} to {upper:.1%}" in findings["Uncertainty"]
    assert findings["Lowest recall"].startswith(f"{quoted_class_name}, with {recalls.min():.1%}")
    assert f"Record more of {quoted_class_name}" in actions and "Test on more recordings" in actions
    assert "recommended" not in actions
    assert "recommended" in get_findings_and_actions(run, "baseline")[1]


def test_overview_recommends_only_target_domain_evaluation_at_perfect_accuracy():
    findings, actions = get_findings_and_actions(make_run(margin=50, clip_count=200), "baseline")
    assert findings["Lowest recall"].startswith("None")
    assert actions == "Evaluate on labelled audio from the target domain."


def test_overview_flags_chance_accuracy_and_optimistic_protocol():
    findings, actions = get_findings_and_actions(make_run(margin=0, metadata={"optimistic": True}))
    assert "held-out" not in findings["Accuracy"] and "expect lower" in findings["Accuracy"]
    assert "audibly distinct" in actions


def test_overview_reports_only_subsets_with_significantly_lower_accuracy():
    run = add_columns(make_run(clip_count=240, fold_count=1), city=lambda row: "ab"[row < 40])
    assert "city" not in get_findings_and_actions(run)[1]
    run.folds[0].test.predicted[:40] = np.arange(40) % 3
    assert "“city” is “b”" in get_findings_and_actions(run)[1]
