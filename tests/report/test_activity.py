import re
from collections import Counter
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from hypothesis import given, strategies as st

from asc_jax.analysis.activity import Gap, RecordingTimeline, Spans, summarise_activity
from asc_jax.report.activity import write_activity_page
from tests.report import browser

CLASSES = ["park", "<script>alert(1)</script>", '"quoted" $x$']
MONDAY = datetime(2024, 5, 6)


def make_timeline(start_time, categories, window_s=10, hop_s=10, name="a.wav"):
    start_s = np.arange(len(categories), dtype=float) * hop_s
    windows = Spans(start_s, start_s + window_s, np.array(categories))
    return RecordingTimeline(name, start_time, windows)


def write_page(path, timelines, classes=CLASSES):
    activity = summarise_activity(timelines, classes, None)
    options = {"notices": [], "has_ood_decisions": True, "details": {}, "warnings": []}
    write_activity_page(path, activity, timelines, **options)
    return path.read_text()


@given(st.integers(0, 2**16), st.sampled_from(["UTC", "Europe/Helsinki", "Australia/Lord_Howe"]))
def test_hourly_durations_equal_a_count_of_minutes_across_daylight_saving(seed, zone_name):
    rng, zone = np.random.default_rng(seed), ZoneInfo(zone_name)
    change_time = datetime(2024, 10, 27, 1) if "Europe" in zone_name else datetime(2024, 10, 5, 15)
    timelines, expected = [], Counter()
    for offset_min in rng.integers(-200, 100, 3).tolist():
        start_time = (change_time + timedelta(minutes=offset_min)).replace(tzinfo=UTC)
        categories = rng.integers(5, size=20)
        timelines.append(make_timeline(start_time, categories, window_s=420, hop_s=420))
        for minute, category in enumerate(np.repeat(categories, 7).tolist()):
            time = (start_time + timedelta(minutes=minute)).astimezone(zone)
            expected[f"{time:%Y-%m-%dT%H}", category] += 60
    activity = summarise_activity(timelines, CLASSES, zone)
    assert expected == {
        (str(activity.hours[row]), category): activity.hourly_durations_s[row, category]
        for row, category in np.argwhere(activity.hourly_durations_s).tolist()
    }


def test_overlapping_windows_count_once_and_sparse_windows_create_no_gap():
    overlapping_timeline = make_timeline(MONDAY, [0, 3, 3, 1], hop_s=4)
    sparse_timeline = make_timeline(MONDAY + timedelta(seconds=22), [0, 0], hop_s=60)
    activity = summarise_activity([overlapping_timeline, sparse_timeline], CLASSES, None)
    assert activity.recording_durations_s.tolist() == [[7, 7, 0, 8, 0], [20, 0, 0, 0, 0]]
    assert activity.ood_segments == [("a.wav", 7, 8, MONDAY + timedelta(seconds=7))]
    assert (activity.gaps, activity.overlap_s) == ([], 0)


def test_activity_handles_gaps_overlaps_and_untimed_recordings():
    extents = [(300, 6), (0, 10), (20, 2), (101, 1)]
    timelines = [make_timeline(MONDAY + timedelta(seconds=s), [0] * count) for s, count in extents]
    activity = summarise_activity([*timelines, make_timeline(None, [1], name="x")], CLASSES, None)
    assert activity.gaps == [Gap(MONDAY + timedelta(seconds=111), 189)]
    assert (activity.overlap_s, activity.untimed_recordings) == (20, ["x"])
    assert activity.hourly_durations_s.tolist() == [[190, 0, 0, 0, 0]]


def test_page_shows_each_hour_and_escapes_names(tmp_path):
    start_time = MONDAY + timedelta(hours=6, minutes=59, seconds=30)
    timeline = make_timeline(start_time, [0, 0, 1, 1, 3], name="<img src=x>.wav")
    page = write_page(tmp_path / "page.html", [timeline])
    assert 'title="06:00 park: 66.7% of 30 s"' in page and 'title="07:00 50.0%"' in page
    assert "<script" not in page and "<img" not in page and "Mon 06 May" in page
    assert "Never predicted: &#34;quoted&#34; $x$." in page


@pytest.mark.parametrize("day_count, class_count, max_kb", [(7, 15, 300), (800, 100, 1600)])
def test_page_size_is_bounded_despite_a_reset_clock(day_count, class_count, max_kb, tmp_path):
    rng = np.random.default_rng(0)
    timelines = [make_timeline(datetime(1970, 1, 1), [0])] + [
        make_timeline(
            MONDAY + timedelta(days=day), rng.integers(class_count + 2, size=144), 600, 600
        )
        for day in range(day_count)
    ]
    page = write_page(tmp_path / "page.html", timelines, list(map(str, range(class_count))))
    assert len(page) < 1000 * max_kb and "days without audio" in page
    assert 100 <= int(re.search(r'viewBox="0 0 (\d+) ', page)[1]) <= 200


@pytest.mark.skipif(not browser.EXECUTABLE, reason="chromium is not installed")
def test_page_does_not_overflow_a_narrow_viewport(tmp_path):
    categories = np.random.default_rng(0).integers(6, size=1000)
    timeline = make_timeline(MONDAY, categories, 600, 600, name="x" * 300)
    write_page(tmp_path / "page.html", [timeline], [*CLASSES, "y" * 200])
    with browser.launch_chromium(tmp_path / "profile") as tab:
        viewport = {"width": 360, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        tab.call_method("Emulation.setDeviceMetricsOverride", **viewport)
        tab.open_file(tmp_path / "page.html")
        assert tab.run_script("return document.documentElement.scrollWidth") <= 360
