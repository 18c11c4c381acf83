"""Many clients at once, some of them ill-behaved. Each records how its requests ended, and the test judges that."""

import http.client
import json
import random
import socket
import threading
import time
from collections import Counter
from typing import Any

from guarded import COMPLETIONS, ENDLESS, SHORT, GuardedDaemon, Reply, bearer, encode_request, read_reply
from harness import PATIENCE_SECONDS, wait_until
from recall import STREAMS, recall_messages

CLIENTS = 256
NEVER = float("inf")
CHAT = "/v1/chat/completions"
# The test model is known to recall these, on every device.
CODES = [f"{number:06}" for number in random.Random(0).sample(range(10**6), STREAMS)]
BAD_REQUESTS = [
    (COMPLETIONS, b'{"prompt": [', 400),
    (COMPLETIONS, {**SHORT, "temperature": -1}, 400),
    (COMPLETIONS, {**SHORT, "prompt": [5] * 20_000}, 400),
    (COMPLETIONS, {**SHORT, "model": "another"}, 404),
    (CHAT, b"\xff" * 1000, 400),
    ("/nowhere", {}, 404),
]


def name_error(error: Any) -> str:
    return "stopping" if error["message"] == "the server is stopping" else str(error["code"])


def name_refusal(reply: Reply) -> str:
    if reply.status == 503 and not reply.headers["Retry-After"]:
        return "503 with no Retry-After"
    return name_error(reply.error)


def events_of(stream: bytes) -> list[Any]:
    return [json.loads(line[6:]) for line in stream.split(b"\n") if line.startswith(b"data: {")]


def name_stream_error(events: list[Any]) -> str | None:
    return "in a stream: " + name_error(events[-1]["error"]) if "error" in events[-1] else None


def judge_answer(reply: Reply, code: str) -> str:
    if reply.status != 200:
        return name_refusal(reply)
    if reply.body.startswith(b"{"):
        answer = json.loads(reply.body)["choices"][0]["message"]["content"]
    else:
        events = events_of(reply.body)
        if error := name_stream_error(events):
            return error
        answer = "".join(event["choices"][0]["delta"].get("content") or "" for event in events)
    return "right" if answer == f"Your code is {code}." else f"wrong: {answer!r} for {code}"


class Client:
    """Each way to behave makes one request, and names how it ended."""

    def __init__(self, daemon: GuardedDaemon, seed: int) -> None:
        self.daemon, self.key, self.random = daemon, bearer(daemon.key), random.Random(seed)
        self.sent_at = NEVER

    def _begin(self, path: str, body: object, key: dict[str, str]) -> socket.socket:
        connection = self.daemon.begin(path, body, key)
        self.sent_at = time.monotonic()
        return connection

    def _send(self, path: str, body: object, key: dict[str, str]) -> Reply:
        with self._begin(path, body, key) as connection:
            return read_reply(connection)

    def _question(self, stream: bool) -> tuple[Any, str]:
        index = self.random.randrange(len(CODES))
        messages = recall_messages(CODES[index], other_turns=index % 4)
        return {"messages": messages, "temperature": 0, "max_tokens": 64, "stream": stream}, CODES[index]

    def ask(self) -> str:
        body, code = self._question(stream=self.random.random() < 0.5)
        return judge_answer(self._send(CHAT, body, self.key), code)

    def read_slowly(self) -> str:
        body, code = self._question(stream=True)
        with self._begin(CHAT, body, self.key) as connection, http.client.HTTPResponse(connection) as reply:
            reply.begin()
            received = b""
            while piece := reply.read(500):
                received += piece
                time.sleep(0.05)
            return judge_answer(Reply(reply.status, reply.headers, received), code)

    def hang_up_in_a_stream(self) -> str:
        """Some read for so long that their pages run out."""
        prompt = [self.random.randrange(5, 200)] * self.random.randrange(1, 200)
        body = {**ENDLESS, "prompt": prompt, "stream": True, "n": self.random.choice([1, 2])}
        with self._begin(COMPLETIONS, body, self.key) as connection, http.client.HTTPResponse(connection) as reply:
            reply.begin()
            if reply.status != 200:
                return name_refusal(Reply(reply.status, reply.headers, reply.read()))
            patience = self.random.randrange(self.random.choice([4000, 60_000]))
            received = reply.read(patience)
        return (len(received) < patience and name_stream_error(events_of(received))) or "hung up"

    def hang_up_early(self) -> str:
        request = encode_request(COMPLETIONS, ENDLESS, self.key)
        with self.daemon.connect() as connection:
            connection.sendall(request[: self.random.randrange(2 * len(request))])
            time.sleep(self.random.random() / 10)
        return "hung up"

    def send_nonsense(self) -> str:
        path, body, status = self.random.choice(BAD_REQUESTS)
        reply = self._send(path, body, self.key)
        if reply.status >= 500:
            return name_refusal(reply)
        return "refused" if reply.status == status else f"{reply.status} in place of {status}"

    def use_a_wrong_key(self) -> str:
        return "refused" if self._send(COMPLETIONS, SHORT, bearer("wrong")).status == 401 else "let in"

    def act(self) -> str:
        self.sent_at = NEVER
        ways = [self.hang_up_in_a_stream, self.hang_up_early, self.send_nonsense, self.use_a_wrong_key]
        return self.random.choice([*ways, *[self.ask] * 4, self.read_slowly])()


class Crowd:
    """Acts while its `with` block runs. Leaving it waits for the requests under way."""

    def __init__(self, daemon: GuardedDaemon) -> None:
        self.outcomes: Counter[str] = Counter()
        self._disturbed_at = NEVER
        self._lock, self._done = threading.Lock(), threading.Event()
        self._threads = [threading.Thread(target=self._run, args=[Client(daemon, seed)]) for seed in range(CLIENTS)]

    def __enter__(self) -> "Crowd":
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        for thread in self._threads:
            thread.join(PATIENCE_SECONDS)

    def wait_for_answers(self, count: int) -> None:
        wait_until(lambda: self.outcomes["right"] >= count or self.unexpected(), f"{count} answers")

    def expect_exit(self) -> None:
        """A request that is not sent by now may find no server."""
        self._disturbed_at = time.monotonic()

    def unexpected(self, *also_expected: str) -> dict[str, int]:
        expected = {"right", "refused", "hung up", "overloaded", *also_expected}
        with self._lock:
            return {outcome: count for outcome, count in self.outcomes.items() if outcome not in expected}

    def _run(self, client: Client) -> None:
        while not self._done.wait(client.random.random()):
            try:
                outcome = client.act()
            except Exception as failure:
                is_gone = isinstance(failure, ConnectionError) and client.sent_at > self._disturbed_at
                outcome = "no server" if is_gone else repr(failure)
            with self._lock:
                self.outcomes[outcome] += 1
