"""`label`: its table, its server's access rules, and the page in a real browser."""

import contextlib
import errno
import http.client
import io
import json
import threading
import urllib.parse

import numpy as np
import pytest
import soundfile

from asc_jax import UserError
from asc_jax.index import create_label_server, label_table
from asc_jax.index.server import compute_spectrogram
from asc_jax.index.session import LabelSession
from tests.data.layouts import load_source
from tests.index.generated import get_true_class, write_index
from tests.report import browser
from tests.runs.harness import parse_table, spawn_command, train_system

CLASSES = ("<img src=x onerror=alert(1)>", "=1+1", 'a "quoted" 公園 👨\u200d🔧')
FILE_PREFIX = "=<b onclick='x'>\"&amp;\t"
READ_PAGE_SCRIPT = """
    while (document.body?.ariaBusy !== "false")
      await new Promise((resolve) => setTimeout(resolve, 5));
    await document.getElementById("spectrogram").decode();
    const getText = (id) => document.getElementById(id).textContent;
    return {
      name: getText("item-name"), time: getText("item-time"), status: getText("status"),
      summary: getText("summary"), injectedCount: document.querySelectorAll("b, [onerror]").length,
      classes: [...document.querySelectorAll("#classes bdi")].map((node) => node.textContent),
    };"""
READ_DURATION_SCRIPT = """
    const player = document.querySelector("audio");
    while (!player.readyState && !player.error)
      await new Promise((resolve) => setTimeout(resolve, 5));
    return player.duration;"""


@pytest.fixture
def index(tmp_path):
    return write_index(tmp_path, prefix=FILE_PREFIX)


@contextlib.contextmanager
def run_server_in_thread(index, labels_path):
    url, server = create_label_server(index, labels_path)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    try:
        yield urllib.parse.urlsplit(url), server
    finally:
        server.shutdown()


@contextlib.contextmanager
def run_server_in_subprocess(index, labels_path):
    with spawn_command("label", index.directory, f"--labels={labels_path}") as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


def send_request(url, target, body=None, **headers):
    with contextlib.closing(http.client.HTTPConnection(url.netloc)) as connection:
        method, payload = ("GET", None) if body is None else ("POST", json.dumps(body))
        connection.request(method, target, payload, {"Content-Type": "application/json"} | headers)
        response = connection.getresponse()
        return response.status, response.read()


def label_next_item(session, tab_id, label):
    item = session.get_state(tab_id)["item"]
    session.set_label(tab_id, item["id"], label)
    return item


def read_labels(path):
    return [
        (row[0].rpartition("/")[2], float(row[1]), row[3])
        for row in parse_table(path.read_text())[1]
    ]


def label_window_by_keyboard(tab):
    """Labels the displayed window with its true class, and returns the expected row."""
    tab.call_method("Page.bringToFront")
    page = tab.run_script(READ_PAGE_SCRIPT)
    start_s = float(page["time"].split()[0].split(":")[-1])
    label = CLASSES[get_true_class(page["name"], start_s)]
    if label in page["classes"]:
        tab.press_key(str(1 + page["classes"].index(label)))
    else:
        tab.press_key("n")
        tab.call_method("Input.insertText", text=label)
        tab.press_key("Enter")
    next_page = tab.run_script(READ_PAGE_SCRIPT)
    assert (next_page["status"], next_page["injectedCount"]) == (f"Saved '{label}'.", 0)
    return page["name"], start_s, label


@pytest.mark.skipif(not browser.EXECUTABLE, reason="needs Chromium")
def test_keyboard_labels_persist_across_sigkill_and_tabs_and_are_trainable(index, tmp_path):
    path = tmp_path / "labels.tsv"
    with browser.launch_chromium(tmp_path / "profile") as tab:
        with run_server_in_subprocess(index, path) as url:
            tab.open_url(url)
            expected_rows = [label_window_by_keyboard(tab) for _ in range(20)]
            tab.press_key("u")
            page = tab.run_script(READ_PAGE_SCRIPT)
            assert page["name"] == expected_rows.pop()[0] and page["name"].startswith(FILE_PREFIX)
            assert tab.run_script(READ_DURATION_SCRIPT) == 0.5
        tab.press_key("1")
        assert tab.run_script(READ_PAGE_SCRIPT)["status"].startswith("Not confirmed")
        assert read_labels(path) == expected_rows
        with run_server_in_subprocess(index, path) as url:
            tab.open_url(url)
            assert tab.run_script(READ_PAGE_SCRIPT)["summary"].startswith("19 labelled")
            (second_tab := tab.open_tab()).open_url(url)
            expected_rows += [
                label_window_by_keyboard(active_tab) for active_tab in (tab, second_tab) * 3
            ]
    assert read_labels(path) == expected_rows and len({row[:2] for row in expected_rows}) == 25
    results = train_system("baseline", path, tmp_path / "run", data__fold_count=2)
    assert results["classes"] == sorted(CLASSES)
    assert results["clips"] == path.read_text().count("\trandom") == 2


def test_server_rejects_unauthorised_requests(index, tmp_path):
    with run_server_in_thread(index, tmp_path / "labels.tsv") as (url, server):
        assert server.socket.getsockname()[0] == "127.0.0.1"
        state = send_request(url, f"/action?{url.query}", {"action": "refresh", "tab": "a"})[1]
        item = json.loads(state)["state"]["item"]
        body = {"action": "label", "tab": "a", "id": item["id"], "label": "x"}
        for route, payload in {
            "": None,
            "audio/0": None,
            "spectrogram/0": None,
            "action": body,
        }.items():
            for query, headers in [
                ("", {}),
                ("token=%C3%A9", {}),
                (url.query[:-1], {}),
                (url.query, {"Origin": "http://example.test"}),
                (url.query, {"Origin": "null"}),
                (url.query, {"Origin": f"http://127.0.0.1:{url.port + 1}"}),
                (url.query, {"Host": f"example.test:{url.port}"}),
            ]:
                assert send_request(url, f"/{route}?{query}", payload, **headers)[0] == 403
        for target in ("2", "-1", "../index/index.json", urllib.parse.quote(item["directory"])):
            assert send_request(url, f"/audio/{target}?{url.query}")[0] in (308, 404)
        for invalid_fields in ({"id": 2}, {"id": -1}, {"label": 3}, {"tab": None}, {"action": "x"}):
            assert send_request(url, f"/action?{url.query}", body | invalid_fields)[0] == 400
        assert send_request(url, f"/action?{url.query}", body | {"label": "x" * 5000})[0] == 413
        assert not (tmp_path / "labels.tsv").exists()

        waveform, rate_hz = soundfile.read(
            io.BytesIO(send_request(url, f"/audio/0?{url.query}")[1])
        )
        peak_hz = np.abs(np.fft.rfft(waveform)).argmax() * rate_hz / len(waveform)
        assert peak_hz == pytest.approx(
            300 * 3 ** get_true_class(item["name"], item["start_s"]), rel=0.04
        )
        with pytest.raises(UserError, match="is unavailable"):
            create_label_server(index, tmp_path / "labels.tsv", port=url.port)


def test_spectrogram_matches_the_frequency_axis():
    # The page centres its four labels in quarters of the height.
    for quarter_index, frequency_hz in enumerate((125, 500, 2000, 8000)):
        image = compute_spectrogram(np.sin(2 * np.pi * frequency_hz * np.arange(32_000) / 32_000))
        assert image.mean(axis=1).argmax() / len(image) == pytest.approx(
            (quarter_index + 0.5) / 4, abs=0.02
        )


def test_concurrent_labels_never_overwrite_each_other(index, tmp_path):
    first_session, second_session = (LabelSession(index, tmp_path / "labels.tsv") for _ in range(2))
    stale_item = second_session.get_state("tab")["item"]
    assert label_next_item(first_session, "tab", "a") == stale_item
    with pytest.raises(UserError, match="was labelled 'a' in another tab"):
        second_session.set_label("tab", stale_item["id"], "b")
    label_next_item(second_session, "tab", "b")
    label_next_item(first_session, "tab", " B ")
    first_session.undo_action("tab")
    assert [row[2] for row in read_labels(tmp_path / "labels.tsv")] == ["a", "b"]


def test_failed_write_is_not_confirmed(index, tmp_path, monkeypatch):
    def raise_disk_full(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(label_table, "open_table_for_writing", raise_disk_full)
    with run_server_in_thread(index, tmp_path / "labels.tsv") as (url, _):
        for action in ("refresh", "label"):
            body = {"action": action, "tab": "a", "id": 0, "label": "x"}
            status, response = send_request(url, f"/action?{url.query}", body)
    result = json.loads(response)
    assert status == 409 and "No space left" in result["error"]
    assert (result["state"]["item"]["id"], result["state"]["done_count"]) == (0, 0)


@pytest.mark.parametrize("label", ["", " ", "x" * 101, "a\0", '{"a": 1}', "#N/A", "park, wind"])
def test_label_that_invalidates_the_table_is_rejected(index, tmp_path, label):
    session = LabelSession(index, tmp_path / "labels.tsv")
    label_next_item(session, "tab", "park")
    with pytest.raises(UserError):
        label_next_item(session, "tab", label)
    assert len(read_labels(tmp_path / "labels.tsv")) == 1


def test_skips_persist_outside_the_table_until_restored(tmp_path):
    index, path = write_index(tmp_path, recording_count=1, window_count=2), tmp_path / "labels.tsv"
    session = LabelSession(index, path)
    skipped_item = session.get_state("tab")["item"]
    session.skip_item("tab", skipped_item["id"])
    session = LabelSession(index, path)
    assert label_next_item(session, "tab", "a")["start_s"] != skipped_item["start_s"]
    assert session.get_state("tab")["item"] is None and len(read_labels(path)) == 1
    session.restore_skipped_items()
    assert session.get_state("tab")["item"]["start_s"] == skipped_item["start_s"]


def test_existing_table_retains_its_layout_and_blank_rows_are_queued_first(tmp_path):
    index, path = write_index(tmp_path, recording_count=2, window_count=2), tmp_path / "labels.csv"
    header = "Survey\nFile;start_s;end_s;Class;Group;Note\n"
    path.write_text(
        f"{header}audio/rec0.wav;0;0,5;park;north;'=windy\naudio/rec1.wav;0;0,5;;south;\n"
    )
    session = LabelSession(index, path)
    assert label_next_item(session, "tab", "tram")["name"] == "rec1.wav"
    assert path.read_text() == (
        f"{header}audio/rec0.wav;0;0,5;park;north;'=windy\naudio/rec1.wav;0;0,5;tram;south;\n"
    )
    for _ in range(2):
        label_next_item(session, "tab", "tram")
    clips = load_source(path, scoring_only=True, find_copies=False).clips
    assert {(clip.path.name, clip.start_s, clip.group) for clip in clips} == {
        (name, start_s, group)
        for name, group in (("rec0.wav", "north"), ("rec1.wav", "south"))
        for start_s in (0, 0.5)
    }


def test_review_table_is_corrected_in_place(tmp_path):
    index, path = write_index(tmp_path), tmp_path / "review.tsv"
    rows = [("outside.wav", "a", "b"), ("audio/rec0.wav", "a", "b"), ("audio/rec1.wav", "b", "a")]
    header = "filename label suggested_label doubt label_probability suggested_probability"
    lines = [f"{header} resolved_path", *(f"{' '.join(row)} 0.5 0.5 0.5 {row[0]}" for row in rows)]
    path.write_text("\n".join(lines).replace(" ", "\t"))
    assert LabelSession(None, path).get_state("tab")["item"]["name"] == "outside.wav"
    session = LabelSession(index, path)
    item = label_next_item(session, "tab", "b")
    assert (item["name"], item["label"], item["suggested_label"]) == ("rec0.wav", "a", "b")
    label_next_item(session, "tab", "a")
    assert session.get_state("tab")["item"] is None
    session.undo_action("tab")
    cells = [(row[1], row[-1]) for row in parse_table(path.read_text())[1]]
    assert cells == [("a", ""), ("b", "yes"), ("b", "")]
    assert LabelSession(index, path).get_state("tab")["item"]["name"] == "rec1.wav"


@pytest.mark.parametrize(
    "text, message",
    [
        ("notes\nabout the survey\n", "has no file column"),
        ("filename\tstart_s\n", "lists no clips"),
        ("filename\tstart_ms\tend_ms\tlabel\na.wav\t0\t500\tx\n", "other than start_s"),
    ],
)
def test_incompatible_table_is_rejected_unchanged(index, tmp_path, text, message):
    (path := tmp_path / "labels.tsv").write_text(text)
    with pytest.raises(UserError, match=message):
        LabelSession(index, path)
    assert path.read_text() == text


@pytest.mark.parametrize("directory", ["../audio", "link"])
def test_new_row_inherits_group_and_fold_through_any_path(tmp_path, directory):
    index = write_index(tmp_path, recording_count=1, window_count=2)
    (path := tmp_path / "tables/labels.csv").parent.mkdir()
    (path.parent / "link").symlink_to(tmp_path / "audio")
    first_row = f"{directory}/rec0.wav,0,0.5,park,north,test"
    rows = [first_row, "other.wav,0,0.5,park,south,train"]
    path.write_text("\n".join(["filename,start_s,end_s,label,group,fold", *rows]))
    session = LabelSession(index, path)
    label_next_item(session, "tab", "tram")
    assert (
        path.read_text()
        .splitlines()[-1]
        .startswith(f"{directory}/rec0.wav,0.5,1.0,tram,north,test")
    )
    session.undo_action("tab")
    assert len(path.read_text().splitlines()) == 3


def test_new_row_uses_the_decimal_mark_of_the_table(tmp_path):
    index, path = write_index(tmp_path, recording_count=1, window_count=2), tmp_path / "labels.csv"
    path.write_text(
        "filename;start_s;end_s;label\naudio/rec0.wav;0,1;0,500;park\nb.wav;0;1,250;park\n"
    )
    label_next_item(LabelSession(index, path), "tab", "tram")
    times_s = [(clip.start_s, clip.end_s) for clip in label_table.LabelTable(path).clips]
    assert times_s == [(0.1, 0.5), (0, 1.25), (0.5, 1)]


def test_labels_outside_the_index_cause_a_warning(index, tmp_path, caplog):
    (path := tmp_path / "labels.csv").write_text("filename,label\nmoved/rec0.wav,park\n")
    state = LabelSession(index, path).get_state("tab")
    assert "1 of 1 labelled clips are not in the index" in caplog.text
    assert state["warning"] in caplog.text
    assert not LabelSession(index, tmp_path / "new.csv").get_state("tab")["warning"]
