"""What the API tests share. None of them depends on what the test model has learnt."""

import json
import shutil
import socket
from pathlib import Path
from typing import Any

from harness import BINARY, PATIENCE_SECONDS, TEST_MODEL, Daemon

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
ANTHROPIC = "/v1/messages"
SCRIPTED = BINARY.parent / "test" / "api" / "scripted"
CONTEXT = 2048
VOCAB_SIZE = json.loads((TEST_MODEL / "config.json").read_text())["text_config"]["vocab_size"]
SMALL_CACHE = ("--kv-cache-memory-bytes", "256M", "--max-num-seqs", 4, "--max-model-len", 16384)

PROMPT = "The quick brown fox"
MESSAGES: Any = [{"role": "user", "content": "Hello"}]
TOOLS: Any = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
# Twelve tokens, the same every time.
FIXED = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "return_token_ids": True}
ENDLESS = {"prompt": PROMPT, "max_tokens": 10**6, "ignore_eos": True}
# Varied enough that a stop string or a seed has something to bite on.
VARIED = {"temperature": 20, "top_k": 0, "top_p": 1, "seed": 1, "max_tokens": 40}


def script(text: str, bytewise: bool = False) -> str:
    """A message that makes the scripted daemon generate `text`."""
    return f"⟦{'¦' * bytewise}{text}⟧"


def complete(daemon: Daemon, **fields: object) -> Any:
    """The choice that answers a completion request."""
    return daemon.post(COMPLETIONS, {"prompt": PROMPT, **FIXED, **fields})["choices"][0]


def chat(daemon: Daemon, **fields: object) -> Any:
    """The whole reply to a chat request."""
    return daemon.post(CHAT, {"messages": MESSAGES, **FIXED, **fields})


def tokenize(daemon: Daemon, **fields: object) -> list[int]:
    return list(daemon.post("/tokenize", fields)["tokens"])


def detokenize(daemon: Daemon, tokens: list[int]) -> str:
    return str(daemon.post("/detokenize", {"tokens": tokens})["prompt"])


def parse_events(reply: bytes) -> list[Any]:
    *events, done, rest = reply.decode().replace(": keep-alive\n\n", "").split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(event.startswith("data: ") for event in events)
    return [json.loads(event.removeprefix("data: ")) for event in events]


def stream(daemon: Daemon, path: str, body: dict[str, Any]) -> list[Any]:
    status, reply = daemon.request(path, {**body, "stream": True})
    assert status == 200, reply
    return parse_events(reply)


def connect(daemon: Daemon) -> socket.socket:
    return socket.create_connection(("127.0.0.1", daemon.port), timeout=PATIENCE_SECONDS)


def send_without_reading(daemon: Daemon, path: str, body: object) -> socket.socket:
    data = json.dumps(body).encode()
    connection = connect(daemon)
    connection.sendall(
        b"POST %s HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n\r\n" % (path.encode(), len(data)) + data
    )
    return connection


def copy_test_model(folder: Path, generation_config: object) -> Path:
    """The test model with another generation_config.json, or none."""
    model = folder / "model"
    shutil.copytree(TEST_MODEL, model, ignore=shutil.ignore_patterns("generation_config.json"))
    if generation_config is not None:
        (model / "generation_config.json").write_text(json.dumps(generation_config))
    return model
