import base64
import html
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, f1_score

from asc_jax.analysis.results import compute_results, get_label_indices
from asc_jax.report.figures import count_member_errors, plot_timeline, resample_timeline
from asc_jax.report.formatting import format_bytes, format_duration
from asc_jax.report.layer_figures import compute_cumulative_accuracies, compute_layer_f_measures
from asc_jax.report.page import find_confident_errors, write_report
from asc_jax.report.tables import format_run_summary
from asc_jax.storage import runs
from asc_jax.storage.outcomes import Scores
from tests.report.simulated import LAYERS, SPECIAL_LABELS, make_clips, make_run, skip_figures

pytestmark = pytest.mark.filterwarnings("error")

NOTICE = "These scenes are synthetic."


def read_svg_texts(path):
    nodes = ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")
    return {node.text for node in nodes}


def render_report(workdir, run):
    """Returns the text of `report.html` and the paths of its figures, by name."""
    runs.write_run(workdir, run)
    write_report(workdir)
    figures = {path.stem: path for path in workdir.glob("figures/*")}
    return (workdir / "report.html").read_text(encoding="utf-8"), figures


@pytest.fixture(scope="module")
def stereo_report(tmp_path_factory):
    metadata = {"notices": [NOTICE], "warnings": ["<i>overlap</i>"], "left_out": ["bad.wav: empty"]}
    classes = (*SPECIAL_LABELS, "bell\a")
    run = make_run(classes=classes, margin=1, evaluation="labelled", metadata=metadata)
    return run, *render_report(tmp_path_factory.mktemp("run"), run)


def test_report_embeds_every_figure_file(stereo_report):
    _, page, figures = stereo_report
    assert set(figures) == {
        *("confusion", "confusion_grid", "reliability", "evaluation_confusion"),
        *("training", "duplication", "input_influence"),
    }
    embedded_files = {
        base64.b64decode(uri.removeprefix("data:image/svg+xml;base64,"))
        for uri in re.findall(r'src="([^"]*)"', page)
    }
    assert embedded_files == {path.read_bytes() for path in figures.values()}
    assert all(f'id="{link[1:]}"' in page for link in re.findall(r'href="([^"]*)"', page))


def test_report_escapes_labels(stereo_report):
    _, page, figures = stereo_report
    assert all(f"<td>{html.escape(label)}</td>" in page for label in SPECIAL_LABELS)
    assert "<b>x" not in page and "<i>" not in page
    for name in ("confusion", "confusion_grid", "duplication"):
        assert {*SPECIAL_LABELS, r"bell\x07"} <= read_svg_texts(figures[name])


def test_report_and_summary_contain_results_and_notices(stereo_report):
    run, page, figures = stereo_report
    results = compute_results(run)
    lower, upper = results["accuracy_interval"]
    for output in (page, format_run_summary(results)):
        assert f"{results['accuracy']:.1%}" in output
        assert f"{results['evaluation']['accuracy']:.1%}" in output
        assert f"{100 * lower:.1f} to {100 * upper:.1f}" in output
        assert NOTICE in output
    assert all(NOTICE in read_svg_texts(path) for path in figures.values())
    assert all(text in page for text in ("bad.wav: empty", "12.3 MB", "21 ms", "table of clips"))


def test_layerwise_report_has_layer_figures_and_all_fusion_rules(tmp_path):
    run = make_run(members=LAYERS, fold_count=1, config={"fusion": {"rule": "learned"}})
    details = {"fusion": {"weights": dict.fromkeys(LAYERS, 1 / len(LAYERS)), "temperature": 0.5}}
    run = run._replace(folds=(run.folds[0]._replace(details=details),))
    with skip_figures():
        page, figures = render_report(tmp_path, run)
    assert {"layers", "f_measure", "cumulative", "fusion"} <= set(figures)
    assert "without the p-conv layers" in read_svg_texts(figures["cumulative"])
    assert "oracle selection" in page and "asc-jax reproduce singh2018 DATA --workdir=DIR" in page
    assert {"learned weights", "summed scores", "majority vote"} <= read_svg_texts(
        figures["fusion"]
    )


def test_layer_metrics_match_direct_computation():
    run = make_run(members=LAYERS, fold_count=1, margin=1, clip_count=60)
    scores = run.folds[0].test
    labels = get_label_indices(scores, run.classes)
    for include_pre_activation, layers in ((True, [0, 1, 2, 3, 4, 5]), (False, [0, 2, 3, 5])):
        expected = np.mean(scores.members[layers].sum(axis=0).argmax(axis=-1) == labels)
        actual = compute_cumulative_accuracies(run, include_pre_activation=include_pre_activation)
        assert actual["conv3"] == expected
    expected = f1_score(labels, scores.members[5].argmax(axis=-1), average=None)
    np.testing.assert_allclose(compute_layer_f_measures(run)["conv3"], expected)


def test_count_member_errors_matches_scikit_learn():
    run = make_run(margin=1)
    scores = run.folds[1].test
    labels = get_label_indices(scores, run.classes)
    expected = confusion_matrix(labels, scores.members[1].argmax(-1))
    np.fill_diagonal(expected, 0)
    np.testing.assert_array_equal(count_member_errors(run, ["right"])[0, 1], expected)


def test_report_omits_accuracy_for_unlabelled_clips(tmp_path):
    run = make_run(fold_count=0, evaluation="unlabelled")
    page, figures = render_report(tmp_path, run)
    assert not figures and "no labels" in page and "dcase_labels.txt" in page
    assert format_run_summary(compute_results(run)) == "Evaluation set: 24 clips without labels."


def test_report_omits_interval_for_evaluation_on_single_group(tmp_path):
    run = make_run(fold_count=1, clip_count=2, margin=50)
    (fold,) = run.folds
    test = fold.test._replace(members=fold.test.members[:0])
    fold = fold._replace(member_names=(), test=test, tuning=None, history=[], details={}, chosen={})
    page, figures = render_report(tmp_path, run._replace(folds=(fold,)))
    assert set(figures) == {"confusion", "reliability"}
    assert "100.0%" in page and "no confidence interval" in page
    assert (tmp_path / "submission/dcase_labels.txt").exists()


def test_report_supports_folds_with_different_members_and_inputs(tmp_path):
    stereo_run, mono_run = make_run(), make_run(members=("mean",))
    details = {"input_influence": {"mean": [0.1] * 500}, "mel_inputs": 450}
    folds = (stereo_run.folds[0], mono_run.folds[1]._replace(details=details))
    page, figures = render_report(tmp_path, stereo_run._replace(folds=folds))
    assert re.search(r"<td>left</td><td>([\d.]+)</td><td>-</td><td>\1</td>", page)
    assert {"left", "right", "mean"} <= read_svg_texts(figures["input_influence"])


def test_find_confident_errors_sorts_by_confidence():
    clips = make_clips("a", 4, ("bus", "park"))  # labels: bus, bus, park, park
    probabilities = np.array([[0.99, 0.01], [0.4, 0.6], [0.9, 0.1], [0.2, 0.8]])
    scores = Scores(clips, probabilities[None], probabilities, probabilities.argmax(axis=-1))
    errors = find_confident_errors([scores], ("bus", "park"))
    assert errors == [(clips[2], "bus", 0.9, 0.1), (clips[1], "park", 0.6, 0.4)]


@pytest.mark.parametrize("window_count", [2, 12_000])
def test_resample_timeline_preserves_class_boundary(window_count):
    start_s = 5.0 * np.arange(window_count)
    probabilities = np.eye(2)[(np.arange(window_count) >= window_count // 2).astype(int)]
    edges_s, columns = resample_timeline(start_s, start_s + 5, probabilities)
    np.testing.assert_allclose(columns.sum(axis=1), 1)
    assert edges_s[columns[:, 1].argmax()] == pytest.approx(2.5 * window_count, rel=0.002)


def test_plot_timeline_shows_labels_and_notices_for_single_window(tmp_path):
    path = tmp_path / "timeline.svg"
    plot_timeline(path, "$a_$.wav", SPECIAL_LABELS, [0], [0.1], np.eye(6)[:1], notices=[NOTICE])
    assert {"$a_$.wav", NOTICE, *SPECIAL_LABELS} <= read_svg_texts(path)


def test_format_duration_and_format_bytes_avoid_exponents():
    durations = [format_duration(duration_s) for duration_s in (0.0213, 0.9999, 83, 600, 9000)]
    assert durations == ["21.3 ms", "1 s", "83 s", "10 min", "2.5 h"]
    assert list(map(format_bytes, (1500, 999_999, 2.5e9))) == ["1.5 kB", "1 MB", "2.5 GB"]


def test_report_and_summary_state_missing_mac_count(tmp_path):
    complexity = {"parameters": 61_148, "parameter_bytes": 122_296, "macs_per_second": None}
    run = make_run(fold_count=1, members=("mean",), metadata={"complexity": complexity})
    with skip_figures():
        page, _ = render_report(tmp_path, run)
    assert "61,148 in 122,296 bytes" in page and "cannot be traced" in page
    summary = format_run_summary(compute_results(run))
    assert "61,148 parameters in 122 kB, MACs not counted" in summary


def test_report_and_summary_format_percentages_and_counts_consistently(tmp_path):
    complexity = {"parameters": 3_751_369, "parameter_bytes": 9, "macs_per_second": 69_123_456}
    run = make_run(margin=1, metadata={"complexity": complexity})
    with skip_figures():
        page, _ = render_report(tmp_path, run)
    overview = page.partition('id="overview"')[2].partition("<nav>")[0]
    assert re.search(r"with \d+\.\d% recall on \d+ clips", overview)
    summary = format_run_summary(compute_results(run))
    for text in (overview, summary):
        assert set(re.findall(r"\d\.\d to \d+\.\d(.)", text)) == {"%"}
    for text in (page, summary):
        assert set(re.findall(r"\b3[.,]7[\d,]{2,}|3\.7\d million", text)) == {"3,751,369"}
        assert "69,123,456" in text and "million" not in text
