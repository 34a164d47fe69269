"""An imitation of the Hub's upload API on loopback. It asks for every file inside the commit."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.hub import COMMIT


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_POST(self):
        answer = self.answer(self.server, self.rfile.read(int(self.headers["Content-Length"])))
        body = json.dumps(answer).encode()
        self.send_response(404 if answer is None else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def answer(self, hub, body):
        if self.path == "/api/repos/create":
            hub.repository = json.loads(body)
            hub.url = "{}/{organization}/{name}".format(hub.endpoint, **hub.repository)
            return {"url": hub.url}
        if self.path == "/api/validate-yaml":
            return {}
        if self.path.endswith("/preupload/main"):
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return {"files": [file | mode for file in json.loads(body)["files"]]}
        if self.path.endswith("/commit/main"):
            lines = map(json.loads, body.splitlines())
            files = (line["value"] for line in lines if line["key"] == "file")
            hub.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            return {"commitUrl": f"{hub.url}/commit/{COMMIT}", "commitOid": COMMIT}
        return None


@contextmanager
def receiving_hub():
    """Yield a server with an `endpoint`. It records the new `repository` and its `files`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.endpoint, hub.files = f"http://127.0.0.1:{hub.server_port}", {}
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
