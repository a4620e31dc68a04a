import functools
import hashlib
import http.server
import io
import tarfile
import threading
from pathlib import Path

import pytest

from asc_jax.backbones import load_backbone
from asc_jax.errors import UserError
from asc_jax.storage.weights import PUBLISHED_WEIGHTS, download_weights
from tests.backbones import reference
from tests.runs import harness

WEIGHTS_CONTENT = b"valid weights"


class WeightsHandler(http.server.SimpleHTTPRequestHandler):
    """Returns HTTP 403 for a file whose content is "forbidden"."""

    def do_GET(self):
        path = Path(self.translate_path(self.path))
        if path.is_file() and path.read_bytes() == b"forbidden":
            return self.send_error(403)
        return super().do_GET()


@pytest.fixture
def server_directory(tmp_path, monkeypatch):
    """A directory that a loopback HTTP server publishes instead of the real URLs."""
    directory = tmp_path / "server"
    directory.mkdir()
    monkeypatch.setenv("ASC_JAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(WeightsHandler, directory=directory)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        for name, weights in PUBLISHED_WEIGHTS.items():
            urls = (
                f"http://127.0.0.1:{server.server_port}/{name}{suffix}"
                for suffix in ("", "-mirror")
            )
            sources = tuple(source._replace(url=next(urls)) for source in weights.sources)
            local_weights = weights._replace(
                sources=sources, sha256=hashlib.sha256(WEIGHTS_CONTENT).hexdigest()
            )
            monkeypatch.setitem(PUBLISHED_WEIGHTS, name, local_weights)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield directory
        server.shutdown()


def publish_weights(directory, name, content):
    if name == "soundnet":
        return (directory / name).write_bytes(content)
    with tarfile.open(directory / name, "w:gz") as archive:
        member = tarfile.TarInfo("./1.tflite")
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))


@pytest.mark.parametrize("name", PUBLISHED_WEIGHTS)
def test_download_weights_caches_and_replaces_a_corrupt_file(server_directory, name, capsys):
    publish_weights(server_directory, name, WEIGHTS_CONTENT)
    assert harness.run_command("download", name) == 0
    (server_directory / name).unlink()
    path = download_weights(name)
    assert capsys.readouterr().out.strip() == str(path)
    assert path.read_bytes() == WEIGHTS_CONTENT
    path.write_bytes(b"truncated")
    publish_weights(server_directory, name, WEIGHTS_CONTENT)
    assert download_weights(name).read_bytes() == WEIGHTS_CONTENT


@pytest.mark.parametrize("name", PUBLISHED_WEIGHTS)
def test_failed_download_reports_the_config_key_and_writes_no_file(
    server_directory, name, tmp_path
):
    def assert_load_fails(message):
        with pytest.raises(UserError, match=rf"(?s){message}.*--config\.backbone\.weights"):
            load_backbone(reference.make_backbone_config(name, ""))

    assert_load_fails("404")
    (server_directory / name).write_text("<!DOCTYPE html>")
    assert_load_fails("checksum|not an archive")
    publish_weights(server_directory, name, b"invalid weights")
    assert_load_fails("checksum")
    assert not list((tmp_path / "cache/weights").glob("[!.]*"))


@pytest.mark.parametrize("response", [b"forbidden", b"<!DOCTYPE html>", None])
def test_yamnet_download_falls_back_to_the_mirror(server_directory, response):
    if response is None:
        publish_weights(server_directory, "yamnet", b"invalid weights")
    else:
        (server_directory / "yamnet").write_bytes(response)
    with pytest.raises(
        UserError, match=r"(?s)(403|not an archive|checksum).*-mirror returned HTTP 404"
    ):
        download_weights("yamnet")
    (server_directory / "yamnet-mirror").write_bytes(WEIGHTS_CONTENT)
    assert download_weights("yamnet").read_bytes() == WEIGHTS_CONTENT
