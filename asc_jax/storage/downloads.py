"""Downloads a file with a known checksum, with retries and resumption."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from asc_jax import __version__
from asc_jax.errors import UserError
from asc_jax.progress import logger
from asc_jax.storage import files

if TYPE_CHECKING:
    import requests

_TIMEOUT_S = 60
_RETRY_DELAYS_S = (1, 2, 4, 8, 16)
"""The backoff schedule, which restarts whenever an attempt extends the partial file."""
_MAX_RETRY_DELAY_S = 600
_RETRYABLE_STATUS_CODES = {408, 429, 500, 502, 503, 504}
# Zenodo has blocked the default user agent of `requests`. Byte ranges refer to the encoded body.
_HEADERS = {"User-Agent": f"asc-jax/{__version__}", "Accept-Encoding": "identity"}
_RESUME_HINT = "Run the command again to resume the download."


class _RetryableError(Exception):
    def __init__(self, reason: str, retry_after_s: float = 0) -> None:
        super().__init__(reason)
        self.retry_after_s = retry_after_s


def download_file(
    url: str,
    known_hash: str,
    directory: Path,
    filename: str,
    postprocess: Callable[[Path, str], object] = Path.replace,
) -> Path:
    """Returns `directory / filename`, downloading it unless it exists with `known_hash`."""
    # `known_hash` is `sha256:HEX` or `md5:HEX`, and applies to the output of `postprocess`.
    import filelock
    import pooch

    path = directory / filename
    # Checked before locking, so that a read-only cache works.
    if path.is_file() and pooch.hashes.hash_matches(path, known_hash):
        return path
    # Two URLs may serve different bytes for one file, such as an archive and its member.
    partial_path = directory / f"{filename}.{files.hash_json([url, known_hash])[:8]}.part"

    def download_to_path(url: str, output_path: str, _: object) -> None:
        _download_with_retries(url, partial_path)
        Path(output_path).unlink()  # pooch creates it with mode 0600, but the cache may be shared.
        postprocess(partial_path, output_path)

    pooch.get_logger().setLevel(logging.WARNING)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(directory / f".{filename}.lock"):
            # An earlier command's partial file may cause a checksum mismatch, so retry without it.
            for _ in range(2 if partial_path.exists() else 1):
                try:
                    pooch.retrieve(
                        url, known_hash, filename, directory, downloader=download_to_path
                    )
                    return path
                except UserError:
                    raise
                except ValueError:
                    continue
    except OSError as error:
        raise UserError(f"Cannot write to {directory}: {error.strerror}. {_RESUME_HINT}") from error
    raise UserError(
        f"{filename} has a checksum mismatch, and was discarded. Run the command again. "
        f"If that also fails, {url} no longer serves the file with {known_hash}."
    )


def _download_with_retries(url: str, partial_path: Path) -> None:
    delays_s, max_byte_count = iter(_RETRY_DELAYS_S), _get_size(partial_path)
    while True:
        try:
            return _download_remainder(url, partial_path)
        except _RetryableError as error:
            if _get_size(partial_path) > max_byte_count:
                delays_s, max_byte_count = iter(_RETRY_DELAYS_S), _get_size(partial_path)
            if (delay_s := next(delays_s, None)) is None:
                reason = f"in {len(_RETRY_DELAYS_S) + 1} consecutive attempts"
                raise UserError(f"{error}, {reason}. {_RESUME_HINT}") from error
            if (delay_s := max(delay_s, round(error.retry_after_s))) > _MAX_RETRY_DELAY_S:
                reason = f"with a Retry-After of {delay_s / 60:.0f} minutes"
                raise UserError(f"{error}, {reason}. {_RESUME_HINT}") from error
            logger.info("%s. Retrying in %s s.", error, delay_s)
            time.sleep(delay_s)


def _download_remainder(url: str, partial_path: Path) -> None:
    """Makes one request for the bytes that are missing from `partial_path`."""
    import requests
    import urllib3

    offset = _get_size(partial_path)
    headers = _HEADERS | ({"Range": f"bytes={offset}-"} if offset else {})
    try:
        with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_S) as response:
            if offset and response.status_code == 416:  # The partial file is already complete.
                return
            status_message = f"{url} returned HTTP {response.status_code} {response.reason}"
            if response.status_code in _RETRYABLE_STATUS_CODES:
                raise _RetryableError(status_message, _get_retry_after_s(response))
            if not response.ok:
                raise UserError(f"The server rejected the download: {status_message}.")
            # A server without range support sends the entire file again.
            _write_response(response, partial_path, offset if response.status_code == 206 else 0)
    except requests.exceptions.SSLError as error:
        raise UserError(
            f"The TLS connection for {url} failed: {error}. "
            "Behind a proxy, set REQUESTS_CA_BUNDLE to its certificate."
        ) from error
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        raise _RetryableError(f"The connection for {url} failed or was closed early") from error
    except OSError as error:
        if error.errno:
            raise
        # Without `errno` it is not a disk error: REQUESTS_CA_BUNDLE names a missing file.
        raise UserError(f"Cannot connect to {url}. {error}") from error


def _write_response(response: requests.Response, partial_path: Path, offset: int) -> None:
    from tqdm import tqdm

    remaining_byte_count = response.raw.length_remaining
    progress_bar = tqdm(
        total=remaining_byte_count and offset + remaining_byte_count,
        initial=offset,
        unit="B",
        unit_scale=True,
        leave=False,
        disable=None if logger.isEnabledFor(logging.INFO) else True,
    )
    with progress_bar, partial_path.open("ab" if offset else "wb") as file:
        # Unlike `iter_content`, `read1` returns every byte received before a disconnection.
        while chunk := response.raw.read1(2**20, decode_content=True):
            progress_bar.update(file.write(chunk))


def _get_retry_after_s(response: requests.Response) -> float:
    import urllib3

    try:
        return urllib3.Retry().get_retry_after(response.raw) or 0
    except urllib3.exceptions.InvalidHeader:
        return 0


def _get_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
