import html
import os
import re
import shutil
import sys
from pathlib import Path
from urllib.parse import unquote_to_bytes, urljoin, urlsplit

import numpy as np
import pytest
import soundfile
from hypothesis import given, strategies as st

from asc_jax.report.page import build_audio_urls, write_report
from asc_jax.storage import commit, runs
from asc_jax.storage.outcomes import ScoredClip, Scores
from tests.report import browser
from tests.report.simulated import make_run, skip_figures

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the file names require Linux")

MARKUP = "<img src=x onerror=document.title=1>"
LABELS = ("</td><script>document.title=1</script>", MARKUP)
FILE_STEMS = (
    *("a b", "#1", "why?", "100%25", '"it\'s"', "公園é", "a\\b", "x:y;&amp;"),
    *(MARKUP, "\udce9t\udce9"),
)
PLAY_ALL_CLIPS_SCRIPT = """
const players = [...document.querySelector('.clips').querySelectorAll('audio')];
const waitForEvent = (player, event) =>
  new Promise(resolve => player.addEventListener(event, resolve));
return Promise.all(players.map(async player => {
  if (player.networkState == player.NETWORK_NO_SOURCE) return null;
  await player.play();
  while (!player.played.length) await waitForEvent(player, 'timeupdate');
  player.pause();
  return player.duration;
}));
"""
PLAY_TIME_RANGE_TWICE_SCRIPT = """
const player = document.querySelector('audio[onplay]'), stopTimes = [];
for (const repetition of [1, 2]) {
  const pauseEvent = new Promise(resolve => player.addEventListener('pause', resolve));
  await player.play();
  await pauseEvent;
  stopTimes.push(player.currentTime);
  await new Promise(resolve => setTimeout(resolve, 100));
}
return [player.played.start(0), ...stopTimes];
"""


def resolve_url_to_path(page_url, url):
    return os.fsdecode(unquote_to_bytes(urlsplit(urljoin(page_url, url)).path))


@given(st.binary(min_size=1).filter(lambda name: not {0, ord("/")} & set(name)))
def test_build_audio_urls_supports_any_file_name(name):
    path = f"/sets/a #1/{os.fsdecode(name)}.wav"
    urls = build_audio_urls(ScoredClip("", "", "", "", end_s=1e-2, path=path), Path("/sets/run"))
    assert [resolve_url_to_path("file:///sets/run/report.html", url) for url in urls] == [path] * 2
    assert [urlsplit(url).fragment for url in urls] == ["t=0.000,0.010"] * 2


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    """Contains `data`, whose files differ in duration, and a `run` that misclassifies them."""
    directory = tmp_path_factory.mktemp("project").resolve()
    (directory / "data").mkdir()
    clips = []
    for index, stem in enumerate([*FILE_STEMS, "long"]):
        path = directory / "data" / f"{stem}.wav"
        with path.open("wb") as stream:
            soundfile.write(stream, np.full(8000 * (index + 1), 0.1), 8000, format="WAV")
        clip = ScoredClip(path.name, LABELS[index % 2], str(index), str(index), path=str(path))
        clips.append(clip._replace(columns=((MARKUP, LABELS[index // 2 % 2]),)))
    clips[-1] = clips[-1]._replace(start_s=2.0, end_s=2.3)
    predictions = 1 - np.arange(len(clips)) % 2
    probabilities = 0.005 + 0.99 * np.eye(2)[predictions]
    run = make_run(classes=LABELS, members=("all",), fold_count=1)
    scores = Scores(tuple(clips), probabilities[None], probabilities, predictions)
    with (
        commit.commit_directory(directory / "run", commit.RUN_OUTPUTS) as staging_directory,
        skip_figures(),
    ):
        runs.write_run(staging_directory, run._replace(folds=(run.folds[0]._replace(test=scores),)))
        write_report(staging_directory)
    return directory


def test_report_links_audio_relative_to_committed_run_directory(project_directory):
    report_path = project_directory / "run/report.html"
    page = report_path.read_text("utf-8")
    urls = map(html.unescape, re.findall(r'<source src="([^"]*)"', page))
    paths = {resolve_url_to_path(report_path.as_uri(), url) for url in urls}
    assert paths == set(map(str, (project_directory / "data").iterdir()))
    assert "data:audio" not in page and not list(project_directory.glob("run/**/*.wav"))


def test_read_run_resolves_audio_paths_after_move(project_directory, tmp_path):
    def read_audio_directories():
        run = runs.read_run(tmp_path / "run", finished=False)
        return {Path(clip.path).parent for clip in run.folds[0].test.clips}

    shutil.copytree(project_directory / "run", tmp_path / "run")
    assert read_audio_directories() == {project_directory / "data"}
    (project_directory / "data").rename(tmp_path / "data")
    try:
        assert read_audio_directories() == {tmp_path.resolve() / "data"}
    finally:
        (tmp_path / "data").rename(project_directory / "data")


@pytest.mark.skipif(not browser.EXECUTABLE, reason="chromium is not on PATH")
def test_browser_plays_misclassified_clips_and_shows_escaped_names(project_directory, tmp_path):
    durations_s = list(range(1, len(FILE_STEMS) + 2))
    with browser.launch_chromium(tmp_path / "profile") as tab:
        tab.open_file(project_directory / "run/report.html")
        start_s, *stop_times_s = tab.run_script(PLAY_TIME_RANGE_TWICE_SCRIPT)
        assert start_s == pytest.approx(2)
        assert 2 <= min(stop_times_s) <= max(stop_times_s) < 6, "playback must stop near end_s"
        assert tab.run_script(PLAY_ALL_CLIPS_SCRIPT) == durations_s
        page_text = tab.run_script("return document.body.innerText")
        assert all(name in page_text for name in (*LABELS, *FILE_STEMS[:-1]))
        assert tab.run_script("return document.querySelectorAll('script, [onerror]').length") == 0

        shutil.copytree(project_directory / "run", tmp_path / "without_data/run")
        tab.open_file(tmp_path / "without_data/run/report.html")
        assert tab.run_script(PLAY_ALL_CLIPS_SCRIPT) == durations_s

        project_directory.rename(tmp_path / "with_data")
        try:
            tab.open_file(tmp_path / "with_data/run/report.html")
            assert tab.run_script(PLAY_ALL_CLIPS_SCRIPT) == durations_s
        finally:
            (tmp_path / "with_data").rename(project_directory)
