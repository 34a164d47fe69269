"""Headless Chromium, driven through chromedriver's WebDriver protocol."""

import base64
import json
import os
import re
import shutil
import subprocess
import urllib.request
from contextlib import contextmanager

import pytest

_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--window-size=1280,1000",
]


def _call(url, body=None, method=None):
    data = None if body is None else json.dumps(body).encode()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(url, data, method=method), timeout=120) as response:
        return json.load(response)["value"]


class Browser:
    def __init__(self, session):
        self._session = session

    def call(self, path, body=None):
        return _call(f"{self._session}/{path}", body)

    def open(self, path):
        self.call("url", {"url": path.as_uri()})

    def run(self, script, *arguments):
        return self.call("execute/sync", {"script": script, "args": arguments})

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.run(script, selector)

    def click(self, selector):
        self.call(f"{self._find(selector)}/click", {})

    def type(self, selector, text):
        self.call(f"{self._find(selector)}/clear", {})
        self.call(f"{self._find(selector)}/value", {"text": text})

    def errors(self):
        """Return the exceptions, refused loads and policy violations since the last call."""
        return [entry["message"] for entry in self.call("se/log", {"type": "browser"})]

    def screenshot(self):
        return base64.b64decode(self.call("screenshot"))

    def _find(self, selector):
        (element,) = self.call("element", {"using": "css selector", "value": selector}).values()
        return f"element/{element}"


@contextmanager
def chromium():
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("chromium and chromedriver are not both on PATH")
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    options = {"binary": binary, "args": _FLAGS + ["--no-sandbox"] * as_root}
    wanted = {"goog:chromeOptions": options, "goog:loggingPrefs": {"browser": "SEVERE"}}
    with subprocess.Popen([driver, "--port=0"], stdout=subprocess.PIPE, text=True) as process:
        try:
            ports = (re.search(r"successfully on port (\d+)", line) for line in process.stdout)
            url = f"http://127.0.0.1:{next(filter(None, ports))[1]}/session"
            session = f"{url}/{_call(url, {'capabilities': {'alwaysMatch': wanted}})['sessionId']}"
            try:
                yield Browser(session)
            finally:
                _call(session, method="DELETE")
        finally:
            process.terminate()
