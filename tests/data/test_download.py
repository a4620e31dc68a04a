import hashlib
import http.server
import io
import logging
import random
import shutil
import tarfile
import threading
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from asc_jax.data.corpus import DataOptions
from asc_jax.data.loading import load_corpus
from asc_jax.data.sources.public_datasets import CATALOGUE, Archive, PublicDataset, download_dataset
from asc_jax.errors import UserError
from asc_jax.storage import downloads
from tests.data.layouts import write_dataset


class FileRequestHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path[1:]
        server.requests.append(name)
        server.headers.append(self.headers)
        if name not in server.files:
            return self.send_error(404)
        if server.error_responses:
            status, retry_after = server.error_responses.pop(0)
            return self.send_body(status, b"", {"Retry-After": retry_after} if retry_after else {})
        body = server.files[name]
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.supports_ranges else 0
        if start >= len(body):
            return self.send_body(416, b"", {})
        range_headers = (
            {"Content-Range": f"bytes {start}-{len(body) - 1}/{len(body)}"} if start else {}
        )
        sent_byte_count = (
            max(int(0.97 * len(body)) - start, 0)
            if name in server.truncated_names
            else server.max_response_bytes
        )
        self.send_body(206 if start else 200, body[start:], range_headers, sent_byte_count)

    def send_body(self, status, body, headers, sent_byte_count=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body[:sent_byte_count])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A loopback server. `publish_dataset` makes it the only address in the catalogue."""
    monkeypatch.setenv("ASC_JAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in list(CATALOGUE):
        monkeypatch.setitem(CATALOGUE, name, CATALOGUE[name]._replace(archives=()))
    with http.server.HTTPServer(("127.0.0.1", 0), FileRequestHandler) as server:
        server.requests, server.headers, server.error_responses, server.delays_s = [], [], [], []
        server.truncated_names, server.supports_ranges = set(), True
        server.max_response_bytes = None
        monkeypatch.setattr(downloads, "time", SimpleNamespace(sleep=server.delays_s.append))

        def publish_dataset(files, name="tut2016"):
            server.files = files
            base_url = f"http://127.0.0.1:{server.server_port}"
            archives = tuple(
                Archive(f"{base_url}/{file}", len(body), hashlib.md5(body).hexdigest())
                for file, body in files.items()
            )
            CATALOGUE[name] = PublicDataset(
                "A set", "CC BY", archives, CATALOGUE[name].parent_dataset
            )

        server.publish_dataset = publish_dataset
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


BODY = random.Random(0).randbytes(100_000)


@pytest.fixture
def get_file_bytes(server, tmp_path):
    server.files = {"file": BODY}
    url = f"http://127.0.0.1:{server.server_port}/file"
    known_hash = f"sha256:{hashlib.sha256(BODY).hexdigest()}"
    return lambda: downloads.download_file(
        url, known_hash, tmp_path / "downloads", "weights.bin"
    ).read_bytes()


def test_download_file_retries_after_rate_limiting(server, get_file_bytes):
    server.error_responses = [(429, "30"), (503, None), (429, "soon")]
    assert get_file_bytes() == get_file_bytes() == BODY
    assert server.delays_s == [30, 2, 4] and len(server.requests) == 4
    assert all(headers["User-Agent"].startswith("asc-jax/") for headers in server.headers)


@pytest.mark.parametrize(
    ("error_response", "message"),
    [((429, "7200"), "Retry-After of 120 minutes"), ((429, None), "429.*6 consecutive attempts")],
)
def test_download_file_limits_retry_delay_and_count(
    server, get_file_bytes, error_response, message
):
    server.error_responses = [error_response] * 20
    with pytest.raises(UserError, match=message):
        get_file_bytes()


def test_download_file_resumes_after_repeated_disconnects(server, get_file_bytes):
    server.max_response_bytes = 10_000
    assert get_file_bytes() == BODY and len(server.requests) == 10


@pytest.mark.parametrize("case", ["resumes", "no ranges", "part is corrupt", "part is complete"])
def test_download_file_resumes_an_earlier_partial_file(server, get_file_bytes, tmp_path, case):
    server.truncated_names = {"file"}
    with pytest.raises(UserError, match="was closed early"):
        get_file_bytes()
    (partial_path,) = (tmp_path / "downloads").glob("weights*")
    assert partial_path.read_bytes() == BODY[:97_000]
    server.truncated_names, server.headers, server.supports_ranges = set(), [], case != "no ranges"
    if case.startswith("part"):
        partial_path.write_bytes(BODY if case == "part is complete" else bytes(97_000))
    assert get_file_bytes() == BODY and not partial_path.exists()
    assert server.headers[0]["Range"] == f"bytes={100_000 if 'complete' in case else 97_000}-"
    assert len(server.headers) == 1 + (case == "part is corrupt")


def test_extracted_file_has_default_permissions(server, tmp_path):
    server.files = {"file": BODY}
    url = f"http://127.0.0.1:{server.server_port}/file"
    known_hash = f"md5:{hashlib.md5(b'member').hexdigest()}"
    path = downloads.download_file(
        url, known_hash, tmp_path, "member", lambda _, target: Path(target).write_bytes(b"member")
    )
    (tmp_path / "other").touch()
    assert path.stat().st_mode == (tmp_path / "other").stat().st_mode


def test_download_file_reports_a_missing_ca_bundle(server, tmp_path, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "absent.pem"))
    with pytest.raises(UserError, match=r"certificate.*absent\.pem"):
        downloads.download_file(f"https://127.0.0.1:{server.server_port}/a", "md5:0", tmp_path, "a")


def test_download_file_replaces_a_corrupt_cached_file(get_file_bytes, tmp_path):
    get_file_bytes()
    (tmp_path / "downloads" / "weights.bin").write_bytes(b"cut")
    assert get_file_bytes() == BODY


def make_zip(name):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(name, "content")
    return file.getvalue()


def make_tar(name, link=""):
    file, member = io.BytesIO(), tarfile.TarInfo(name)
    member.type, member.linkname = tarfile.SYMTYPE if link else tarfile.REGTYPE, link
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        archive.addfile(member, io.BytesIO())
    return file.getvalue()


def test_download_dataset_keeps_completed_archives_after_a_disconnect(server, caplog):
    server.publish_dataset(
        {"1.zip": make_zip("set/audio/a.wav"), "2.tar.gz": make_tar("set/meta.txt")}
    )
    server.truncated_names = {"2.tar.gz"}
    with (
        caplog.at_level(logging.INFO, "asc_jax"),
        pytest.raises(UserError, match="was closed early"),
    ):
        download_dataset("tut2016")
    assert "GB. Licence: CC BY" in caplog.messages[0]
    server.truncated_names = set()
    root = download_dataset("tut2016")
    assert (root / "audio/a.wav").read_text() == "content" and (root / "meta.txt").exists()
    assert download_dataset("tut2016") == root
    assert server.requests.count("1.zip") == 1
    shutil.rmtree(root)
    assert (download_dataset("tut2016") / "audio/a.wav").exists()


def test_download_dataset_reports_checksum_mismatch_and_404(server, tmp_path):
    server.publish_dataset({"1.zip": make_zip("a.wav")})
    server.files = {"1.zip": make_zip("other.wav")}
    with pytest.raises(UserError, match=r"1\.zip has a checksum mismatch"):
        download_dataset("tut2016")
    assert not [*tmp_path.rglob("*.wav"), *tmp_path.rglob("*.zip")]
    server.files = {}
    with pytest.raises(UserError, match="404"):
        download_dataset("tut2016")


def test_download_dataset_rejects_path_traversal(server, tmp_path):
    names = ["../out.wav", "a/../../out.wav", "..\\out.wav", str(tmp_path / "out.wav")]
    archives = [{"1.zip": make_zip(name)} for name in names]
    archives += [
        {"1.tar.gz": body} for body in (make_tar(names[0]), make_tar("out.wav", link=".."))
    ]
    for files in archives:
        server.publish_dataset(files)
        with pytest.raises(UserError, match="unsafe"):
            download_dataset("tut2016")
    assert not list(tmp_path.rglob("*out.wav"))


def test_esc10_reuses_the_esc50_download(server, tmp_path):
    write_dataset("esc50", tmp_path / "site" / "ESC-50-commit")
    body = Path(shutil.make_archive(tmp_path / "esc", "zip", tmp_path / "site")).read_bytes()
    for name in ("esc10", "esc50"):
        server.publish_dataset({"esc.zip": body}, name)
    assert load_corpus("esc10", DataOptions()).classes == ("dog", "rain")
    assert load_corpus("esc50", DataOptions()).classes == ("dog", "rain", "siren")
    assert server.requests == ["esc.zip"]


def test_download_dataset_lists_valid_names_for_an_unknown_name():
    with pytest.raises(UserError, match="urbansound8k"):
        download_dataset("esc11")
