"""Controls headless Chromium through the DevTools protocol over a pipe."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import threading

EXECUTABLE = shutil.which("chromium") if os.name == "posix" else None
_FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --mute-audio --remote-debugging-pipe
    --autoplay-policy=no-user-gesture-required"""
_TIMEOUT_S = 180
_REQUEST_IDS = itertools.count(1)


class BrowserTab:
    def __init__(self, process):
        self._process, self._session = process, {}
        target = self.call_method("Target.createTarget", url="about:blank")
        self._session = self.call_method("Target.attachToTarget", flatten=True, **target)
        self.call_method("Page.enable")

    def _send_request(self, method, parameters):
        request_id = next(_REQUEST_IDS)
        message = {"id": request_id, "method": method, "params": parameters, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        return request_id

    def _read_messages(self):
        while payload := b"".join(iter(lambda: self._process.stdout.read(1).strip(b"\0"), b"")):
            yield json.loads(payload)
        raise EOFError("Chromium closed the DevTools pipe")

    def call_method(self, method, **parameters):
        request_id = self._send_request(method, parameters)
        responses = (
            message for message in self._read_messages() if message.get("id") == request_id
        )
        return next(responses)["result"]

    def open_tab(self):
        return BrowserTab(self._process)

    def press_key(self, key):
        """Presses and releases a character key or "Enter"."""
        fields = {"text": "\r", "windowsVirtualKeyCode": 13} if key == "Enter" else {"text": key}
        self.call_method("Input.dispatchKeyEvent", type="keyDown", key=key, **fields)
        self.call_method("Input.dispatchKeyEvent", type="keyUp", key=key)

    def open_file(self, path):
        self.open_url(path.as_uri())

    def open_url(self, url):
        self._send_request("Page.navigate", {"url": url})
        events = (message.get("method") for message in self._read_messages())
        assert "Page.frameNavigated" in events and "Page.loadEventFired" in events

    def run_script(self, function_body):
        """Runs `function_body` as an async JavaScript function and returns its value."""
        expression = f"(async () => {{{function_body}}})()"
        response = self.call_method(
            "Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True
        )
        assert "exceptionDetails" not in response, response
        return response["result"].get("value")


@contextlib.contextmanager
def launch_chromium(profile_directory):
    flags = [*_FLAGS.split(), f"--user-data-dir={profile_directory}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    # Chromium reads requests from file descriptor 3 and writes responses to descriptor 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", EXECUTABLE, *flags]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        watchdog = threading.Timer(_TIMEOUT_S, os.killpg, (process.pid, signal.SIGKILL))
        watchdog.start()
        try:
            yield BrowserTab(process)
        finally:
            watchdog.cancel()
            os.killpg(process.pid, signal.SIGKILL)
