"""An OpenAI-compatible server on loopback whose streams a test scripts."""

import json
import threading
from collections.abc import Callable, Iterable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

# Takes a request's body, and gives the pieces of its stream, or an HTTP status to refuse it with.
Script = Callable[[Any], Iterable[bytes] | int]
DONE = b"data: [DONE]\n\n"


def event(**fields: object) -> bytes:
    return f"data: {json.dumps(fields)}\n\n".encode()


def text(piece: str, finish_reason: str | None = None, **fields: object) -> bytes:
    return event(choices=[{"text": piece, "finish_reason": finish_reason}], **fields)


def delta(finish_reason: str | None = None, **fields: str) -> bytes:
    return event(choices=[{"delta": fields, "finish_reason": finish_reason}])


class Handler(BaseHTTPRequestHandler):
    server: "ScriptedServer"

    def do_GET(self) -> None:
        if self.path == "/v1/models":
            self.answer(200, [b'{"data": [{"id": "scripted"}]}'])
        elif self.path == "/metrics" and self.server.metrics:
            self.answer(200, [self.server.metrics.pop(0).encode()])
        else:
            self.answer(404, [])

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.path.endswith("/completions"):
            self.answer(404, [])
            return
        self.server.bodies.append(body)
        self.server.calls.add((self.path, self.headers["Authorization"]))
        outcome = self.server.script(body)
        if isinstance(outcome, int):
            self.answer(outcome, [b'{"error": {"message": "refused by the script"}}'])
        else:
            self.answer(200, outcome)

    def answer(self, status: int, pieces: Iterable[bytes]) -> None:
        self.send_response(status)
        self.end_headers()
        for piece in pieces:
            self.wfile.write(piece)

    def log_message(self, *_: object) -> None:
        pass


class ScriptedServer(ThreadingHTTPServer):
    """Serves inside a `with` block. /metrics gives each of `metrics` once, and is missing after that."""

    request_queue_size = 256

    def __init__(self, script: Script, metrics: Iterable[str] = ()) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.script = script
        self.metrics = list(metrics)
        self.bodies: list[Any] = []
        self.calls: set[tuple[str, str | None]] = set()
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self) -> "ScriptedServer":
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()
