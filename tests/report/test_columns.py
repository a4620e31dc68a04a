import numpy as np
import pytest
from hypothesis import given, strategies as st

from asc_jax.analysis.results import compute_results, get_label_indices
from asc_jax.analysis.subsets import MAX_CATEGORY_COUNT, categorise_columns
from asc_jax.storage import runs
from asc_jax.storage.outcomes import ScoredClip
from tests.report.simulated import add_columns, make_run


def get_categories(name, cells):
    clips = [
        ScoredClip("", "abc"[row % 3], "", "", "XY"[row % 2], columns=((name, cell),) * bool(cell))
        for row, cell in enumerate(map(str, cells))
    ]
    columns = categorise_columns(clips)
    return columns[name].categories if columns else None


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("city", ["paris", "Lyon", "", "Lyon"] * 2, ["Lyon", "paris", "(blank)"]),
        ("floor", [10, 9, 9, 10, -1] * 2, ["-1", "9", "10"]),
        ("wind", range(20), ["0 to 3", "4 to 7", "8 to 11", "12 to 15", "16 to 19"]),
        ("town", [*"ab" * 20, *"cdefghijklmnop"], ["a", "b", "(others)"]),
        ("clip_id", range(100), None),
        ("note", [f"a car, then {index} birds" for index in range(100)], None),
        ("note", ["x" * 500, "y" * 500] * 9, None),
        ("hash", "abcdef", None),
        ("licence", ["CC0"] * 9, None),
        ("Fold", [1, 1, 2, 2] * 3, None),
        ("source_label", "xy" * 6, None),
        ("target", [7, 8, 9] * 4, None),
    ],
)
def test_categorise_columns_returns_expected_categories(name, cells, expected):
    assert get_categories(name, cells) == expected


def test_categorise_columns_bins_dates_and_numbers_with_missing_values():
    date_bins = get_categories("day", [f"2020-01-{day:02}" for day in range(1, 21)])
    assert date_bins[0] == "2020-01-01 to 2020-01-04"
    number_bins = get_categories("rain", ["NA", "", *(f"{index},5" for index in range(20))])
    assert number_bins[-3:] == ["16,5 to 19,5", "NA", "(blank)"]


def test_categorise_columns_limits_category_count():
    cells = [f"s{index % 200}" for index in range(10_000)]
    assert len(get_categories("site", cells)) == MAX_CATEGORY_COUNT + 1


@given(st.lists(st.text("01.,-e:NA ", max_size=5) | st.floats().map(str), max_size=60))
def test_categorise_columns_returns_unique_categories(cells):
    categories = get_categories("x", cells * 2) or []
    assert len(set(categories)) == len(categories) <= MAX_CATEGORY_COUNT + 2


def test_column_accuracy_matches_direct_computation_after_round_trip(tmp_path):
    run = add_columns(make_run(margin=1), city=lambda row: "ab"[row < 10], constant=lambda row: "x")
    runs.write_run(tmp_path, run)
    stored_run = runs.read_run(tmp_path, finished=False)
    np.testing.assert_equal(stored_run, run)
    is_correct = np.array(
        [fold.test.predicted == get_label_indices(fold.test, run.classes) for fold in run.folds]
    )
    ((name, subsets),) = compute_results(stored_run)["columns"].items()
    assert name == "city" and [subset["clips"] for subset in subsets.values()] == [28, 20]
    expected = [is_correct[:, 10:].mean(), is_correct[:, :10].mean()]
    assert [subset["accuracy"] for subset in subsets.values()] == expected
    lower, upper = subsets["b"]["accuracy_interval"]
    assert lower < subsets["b"]["accuracy"] < upper
