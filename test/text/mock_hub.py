"""A model hub on loopback that holds one repository. As on the real one, weights redirect to another origin."""

import hashlib
import json
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REPOSITORY = "owner/model"

Reply = tuple[int, dict[str, object], bytes]  # status, headers, body


class Origin:
    """Answers with `respond(method, path)`, and records (method, path, authorization)."""

    def __init__(self, respond: Callable[[str, str], Reply]) -> None:
        self.requests: list[tuple[str, str, str | None]] = []
        requests = self.requests

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                requests.append((self.command, self.path, self.headers["Authorization"]))
                status, headers, body = respond(self.command, self.path)
                self.send_response(status)
                for name, value in {"Content-Length": len(body), **headers}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                if self.command == "GET":
                    self.wfile.write(body)

            def do_HEAD(self) -> None:
                self.do_GET()

            def log_message(self, format: str, *args: object) -> None:
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01]).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


class MockHub:
    """`overrides` maps the end of "METHOD path" to the reply to give instead."""

    def __init__(self, files: dict[str, bytes]) -> None:
        self.files = files
        self.commit = "a" * 40
        self.overrides: dict[str, Reply] = {}
        self.front = Origin(self._respond)
        self.storage = Origin(self._respond)

    def close(self) -> None:
        self.front.close()
        self.storage.close()

    def _respond(self, method: str, path: str) -> Reply:
        name = path.rsplit("/", 1)[1]
        for ending, reply in self.overrides.items():
            if f"{method} {path}".endswith(ending):
                return reply
        if path == f"/api/models/{REPOSITORY}/revision/main":
            listing = {"id": REPOSITORY, "sha": self.commit, "siblings": [{"rfilename": file} for file in self.files]}
            return 200, {}, json.dumps(listing).encode()
        if name in self.files and path == f"/storage/{name}":
            return 200, {"ETag": '"of-the-storage"'}, self.files[name]
        if name in self.files and path in (f"/{REPOSITORY}/resolve/{at}/{name}" for at in (self.commit, "main")):
            return self._resolve(name)
        return 404, {}, b"not found"

    def _resolve(self, name: str) -> Reply:
        content = self.files[name]
        etag = f'"{hashlib.sha256(content).hexdigest()}"'
        if not name.endswith(".safetensors"):
            return 200, {"X-Repo-Commit": self.commit, "ETag": f"W/{etag}"}, content
        linked = {"X-Repo-Commit": self.commit, "X-Linked-ETag": etag, "X-Linked-Size": len(content)}
        return 302, {"Location": f"{self.storage.url}/storage/{name}", **linked}, b"Found"
