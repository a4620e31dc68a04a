"""Serves the labelling page on the loopback interface, to a browser that has the token."""

import io
import os
import secrets
import socket
import threading
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import soundfile

from asc_jax.data.audio.reading import read_waveform
from asc_jax.data.audio.windows import to_mono
from asc_jax.data.corpus import Clip
from asc_jax.errors import UserError, require_range
from asc_jax.index.catalogue import Index
from asc_jax.index.session import LabelSession
from asc_jax.storage.files import to_local_path

if TYPE_CHECKING:
    import flask

_LOOPBACK_ADDRESS = "127.0.0.1"
_MAX_REQUEST_BYTES = 4096
_RATE_HZ, _MAX_DURATION_S, _PLAYBACK_PEAK = 32_000, 60, 0.7
_FFT_SIZE, _FRAME_COUNT, _BAND_COUNT, _MIN_FREQUENCY_HZ, _RANGE_DB = 1024, 720, 200, 62.5, 70
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; "
    "img-src blob: data:; media-src blob:; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'"
)


class LabelServer(NamedTuple):
    """A labelling page with a bound socket.

    Attributes:
      url: The page's address, which includes the access token.
      http_server: Its `serve_forever()` handles requests until another thread calls `shutdown()`.
    """

    url: str
    http_server: Any


def create_label_server(
    index: Index | None, labels: str | os.PathLike[str], *, port: int = 0
) -> LabelServer:
    """Binds the labelling page to a loopback port. Requires the `label` extra.

    Args:
      index: The result of `load_index`. It may be None if `labels` is a run's `review.tsv`.
      labels: The table to which labels are saved. It is created with the first label.
      port: The TCP port. The default, 0, selects a free one.

    Returns:
      The page's address, and the server to run.
    """
    require_range("port", port, 0, 65_535)
    try:
        import flask  # noqa: F401
        from werkzeug import serving
    except ImportError as error:
        raise UserError(
            "label requires Flask. Install the 'label' extra: pip install '.[label]'."
        ) from error

    class QuietRequestHandler(serving.WSGIRequestHandler):
        def log(self, *arguments: Any) -> None:  # type: ignore[override]
            """Logs nothing, because every URL contains the token."""

    session, token = LabelSession(index, to_local_path(labels)), secrets.token_urlsafe(24)
    try:
        server_socket = socket.create_server((_LOOPBACK_ADDRESS, port))
    except OSError as error:
        raise UserError(
            f"port is {port}, which is unavailable: {os.strerror(error.errno or 0)}. "
            "Omit it to use a free port."
        ) from error
    with server_socket:
        port = server_socket.getsockname()[1]
        server = serving.make_server(
            _LOOPBACK_ADDRESS,
            port,
            _create_application(session, token, port),
            threaded=True,
            request_handler=QuietRequestHandler,
            fd=server_socket.fileno(),
        )
    return LabelServer(f"http://{_LOOPBACK_ADDRESS}:{port}/?token={token}", server)


def _create_application(session: LabelSession, token: str, port: int) -> flask.Flask:
    import flask
    import matplotlib.image

    application = flask.Flask(__name__, static_folder=None)
    application.config["MAX_CONTENT_LENGTH"] = _MAX_REQUEST_BYTES
    request, session_lock = flask.request, threading.Lock()
    channel = None if session.index is None else session.index.settings.channel

    def read_item(item_id: int) -> np.ndarray:
        if item_id >= len(session.items):
            flask.abort(404)
        return _read_normalised_waveform(session.items[item_id], channel)

    @application.before_request
    def authorise_request() -> None:
        flask.g.nonce = secrets.token_urlsafe(16)
        if not _is_authorised(request, token, port):
            flask.abort(403, "Open the address that `asc-jax label` printed, with its token.")

    @application.after_request
    def add_security_headers(response: flask.Response) -> flask.Response:
        headers = {
            "Content-Security-Policy": _CONTENT_SECURITY_POLICY.format(nonce=flask.g.nonce),
            "Cross-Origin-Resource-Policy": "same-origin",
            "Referrer-Policy": "same-origin",
            "X-Content-Type-Options": "nosniff",
            "Cache-Control": "no-store",
        }
        response.headers.update(headers)
        return response

    @application.errorhandler(UserError)
    @application.errorhandler(OSError)
    def report_error(error: Exception) -> tuple[dict[str, str], int]:
        return {"error": str(error)}, 409

    @application.get("/")
    def get_page() -> str:
        return flask.render_template("label.html", nonce=flask.g.nonce)

    @application.get("/audio/<int:item_id>")
    def get_audio(item_id: int) -> flask.Response:
        soundfile.write(file := io.BytesIO(), read_item(item_id), _RATE_HZ, "PCM_16", format="WAV")
        return flask.Response(file.getvalue(), mimetype="audio/wav")

    @application.get("/spectrogram/<int:item_id>")
    def get_spectrogram(item_id: int) -> flask.Response:
        image, file = compute_spectrogram(read_item(item_id)), io.BytesIO()
        options: Any = {"cmap": "magma", "format": "png", "pil_kwargs": {"compress_level": 1}}
        matplotlib.image.imsave(file, image, vmin=-_RANGE_DB, vmax=0, origin="lower", **options)
        return flask.Response(file.getvalue(), mimetype="image/png")

    @application.post("/action")
    def post_action() -> tuple[dict[str, Any], int]:
        with session_lock:
            if (response := _apply_action(session, request.get_json())) is None:
                flask.abort(400)
            return response, 409 if "error" in response else 200

    return application


def _is_authorised(request: flask.Request, token: str, port: int) -> bool:
    """The `Host` check prevents DNS rebinding, and the `Origin` check cross-site requests."""
    host = request.headers.get("Host")
    return (
        host in (f"{_LOOPBACK_ADDRESS}:{port}", f"localhost:{port}")
        and request.headers.get("Origin") in (None, f"http://{host}")
        and secrets.compare_digest(request.args.get("token", "").encode(), token.encode())
    )


def _apply_action(session: LabelSession, body: object) -> dict[str, Any] | None:
    """Returns the tab's new state with a "message" or an "error", or None for an invalid body."""
    item_ids = range(len(session.items))
    if not (isinstance(body, dict) and isinstance(tab_id := body.get("tab"), str)):
        return None
    try:
        match body:
            case {"action": "refresh"}:
                result = {"message": ""}
            case {"action": "label", "id": int(item_id), "label": str(text)} if item_id in item_ids:
                result = {"message": session.set_label(tab_id, item_id, text)}
            case {"action": "skip", "id": int(item_id)} if item_id in item_ids:
                result = {"message": session.skip_item(tab_id, item_id)}
            case {"action": "undo"}:
                result = {"message": session.undo_action(tab_id)}
            case {"action": "restore"}:
                result = {"message": session.restore_skipped_items()}
            case _:
                return None
    except UserError as error:
        result = {"error": str(error)}
    except OSError as error:
        result = {"error": f"The table was not changed, because it cannot be written: {error}"}
    return result | {"state": session.get_state(tab_id)}


def _read_normalised_waveform(clip: Clip, channel: int | None) -> np.ndarray:
    """Returns at most `_MAX_DURATION_S` of a clip, as mono with a fixed peak."""
    start_s = clip.start_s or 0
    end_s = min(clip.end_s or np.inf, start_s + _MAX_DURATION_S)
    samples = read_waveform(clip.path, _RATE_HZ, start_s=start_s, end_s=end_s, channel=channel)
    waveform = to_mono(samples) - samples.mean()
    return waveform * (_PLAYBACK_PEAK / max(np.abs(waveform).max(), 1e-4))


def compute_spectrogram(waveform: np.ndarray) -> np.ndarray:
    """Returns `[bands, frames]` in dB below the maximum, with bands of equal width in octaves."""
    # Frames overlap by at least half, so a long clip has more of them and no event is missed.
    frame_count = max(_FRAME_COUNT, 2 * len(waveform) // _FFT_SIZE)
    starts = np.linspace(0, len(waveform), frame_count).astype(int)
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(waveform, _FFT_SIZE // 2), _FFT_SIZE)
    power = np.abs(np.fft.rfft(frames[starts] * np.hanning(_FFT_SIZE).astype(np.float32))) ** 2
    centres = np.geomspace(_MIN_FREQUENCY_HZ * _FFT_SIZE / _RATE_HZ, _FFT_SIZE / 2, _BAND_COUNT)
    widths = np.maximum(np.gradient(centres), 1)[:, None]
    filters = np.maximum(1 - np.abs(np.arange(power.shape[1]) - centres[:, None]) / widths, 0)
    band_power = filters.astype(np.float32) @ power.T + 1e-12
    return 10 * np.log10(band_power / max(band_power.max(), 1e-3))
