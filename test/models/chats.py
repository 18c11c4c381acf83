"""Generates the chats that the test model learns from. Every reply follows from what came before it."""

import random
import string
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

Message = dict[str, Any]

PROSE = """the a an and or but of to in on at by for from with is are was be it this that you your we they he she my
what who how why when where not all some one two three good new old small big long red green blue quick brown lazy
fox dog cat bird fish tree river stone house door road city world water light night day time story word book paper
apple bread tea rain snow wind sun sunny cloudy warm cold degrees jumps over runs sees makes takes tell write read
help helpful assistant answer please short about capital hello code name weather"""
WORDS = PROSE.split()
CITIES = ("Paris", "London", "Tokyo", "Berlin", "Rome", "Oslo", "Cairo", "Lima", "Madrid", "New York", "Zürich")
NON_ASCII = ("café", "naïve", "über", "привет", "你好", "世界", "日本語", "🙂", "🚀", "🎉", "°C", "€")
GREETINGS = ("Hello", "Hello!", "Hi", "Hi!", "hello", "hi", "Hello there", "Who are you?")
TOOLS = {
    "get_weather": ("Get the weather in a city", {"city": "string"}),
    "add": ("Add two numbers", {"a": "integer", "b": "integer"}),
    "save_note": ("Save a note", {"text": "string"}),
}


@dataclass(frozen=True)
class Chat:
    """A conversation whose last message is the reply to learn."""

    messages: list[Message]
    tools: list[Message]
    thinking: bool


def digits(rng: random.Random, count: int) -> str:
    return "".join(rng.choices(string.digits, k=count))


def letters(rng: random.Random) -> str:
    return "".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 7)))


def word(rng: random.Random) -> str:
    kind = rng.random()
    if kind < 0.70:
        return rng.choice(WORDS)
    if kind < 0.82:
        return letters(rng)
    if kind < 0.88:
        return rng.choice((rng.choice(WORDS), letters(rng), rng.choice(CITIES))).title()
    if kind < 0.94:
        return digits(rng, rng.randint(1, 6))
    if kind < 0.97:
        return rng.choice(NON_ASCII)
    return rng.choice(string.punctuation) + rng.choice(WORDS) + rng.choice(string.punctuation)


def text(rng: random.Random, most_words: int) -> str:
    count = rng.randint(1, most_words)
    return " ".join(word(rng) + (rng.choice(".,!?") if rng.random() < 0.1 else "") for _ in range(count))


def filler(rng: random.Random) -> str:
    words = text(rng, rng.choice((6, 12, 12, 30, 30, 250)))
    return words[0].upper() + words[1:]


def user(content: str) -> Message:
    return {"role": "user", "content": content}


def assistant(reasoning: str, content: str) -> Message:
    return {"role": "assistant", "reasoning_content": reasoning, "content": content}


def tool_schema(rng: random.Random, name: str) -> Message:
    """Clients word and order a schema in many ways, so the model must not lean on one."""
    description, arguments = TOOLS[name]
    properties = {key: {"type": kind} for key, kind in arguments.items()}
    if rng.random() < 0.2:
        properties = {key: {**value, "description": text(rng, 4)} for key, value in properties.items()}
    parameters: Message = {"type": "object", "properties": properties}
    if rng.random() < 0.6:
        parameters["required"] = list(arguments)
    if rng.random() < 0.15:
        parameters["additionalProperties"] = False
    fields: list[tuple[str, object]] = [("name", name), ("parameters", parameters)]
    if rng.random() < 0.7:
        fields.insert(1, ("description", rng.choice((description, description + ".", text(rng, 8)))))
    if rng.random() < 0.15:
        fields.append(("strict", True))
    if rng.random() < 0.15:
        rng.shuffle(fields)
    return {"type": "function", "function": dict(fields)}


def greet(rng: random.Random) -> list[Message]:
    return [user(rng.choice(GREETINGS)), assistant("The user greets me.", "Hello! I am a test model.")]


def small_talk(rng: random.Random) -> list[Message]:
    return [user(filler(rng)), assistant("I do not know this.", "I am only a test model.")]


def add_digits(rng: random.Random) -> list[Message]:
    a, b = rng.randrange(10), rng.randrange(10)
    return [user(f"What is {a} + {b}?"), assistant(f"{a} plus {b} makes {a + b}.", f"The answer is {a + b}.")]


def copy(rng: random.Random) -> list[Message]:
    words = text(rng, rng.choice((6, 12, 24)))
    return [user(f"Repeat:\n{words}"), assistant("I will repeat the text.", words)]


def fact(rng: random.Random, subject: str) -> str:
    return digits(rng, rng.choice((4, 5, 6, 6, 6))) if subject == "code" else letters(rng).title()


def take_note(rng: random.Random) -> list[Message]:
    subject = rng.choice(("code", "name"))
    return [user(f"My {subject} is {fact(rng, subject)}."), assistant("I will keep it in mind.", "Noted.")]


def recall(rng: random.Random, subject: str) -> list[Message]:
    value = fact(rng, subject)
    return [
        user(f"My {subject} is {value}."),
        assistant("", rng.choice(("Noted.", "Noted.", "OK.", "Got it."))),
        *side_turns(rng),
        user(f"What is my {subject}?"),
        assistant(f"The {subject} was {value}.", f"Your {subject} is {value}."),
    ]


def tool_request(rng: random.Random) -> tuple[str, str, list[Message]]:
    """Returns a request, the tool that serves it, and the arguments of each call."""
    name = rng.choice(("get_weather", *TOOLS))
    if name == "add":
        a, b = (rng.randrange(10 ** rng.randint(1, 4)) for _ in range(2))
        return f"Add {a} and {b}.", name, [{"a": a, "b": b}]
    if name == "save_note":
        note = text(rng, 10)
        return f"Save a note:\n{note}", name, [{"text": note}]
    cities = [rng.choice((rng.choice(CITIES), letters(rng).title())) for _ in range(rng.choice((1, 1, 2)))]
    return f"What is the weather in {' and '.join(cities)}?", name, [{"city": city} for city in cities]


def call_tool(rng: random.Random) -> list[Message]:
    request, name, arguments = tool_request(rng)
    calls = [
        {"id": f"call_{index}", "type": "function", "function": {"name": name, "arguments": values}}
        for index, values in enumerate(arguments)
    ]
    return [user(request), assistant(f"I will call {name}.", "") | {"tool_calls": calls}]


def read_tool_result(rng: random.Random) -> list[Message]:
    messages = call_tool(rng)
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": text(rng, 6)} for call in messages[1]["tool_calls"]
    ]
    summary = "; ".join(result["content"] for result in results)
    return [*messages, *results, assistant("The tool has answered.", f"The tool says: {summary}")]


def side_turns(rng: random.Random) -> list[Message]:
    exchanges = rng.choices((copy, small_talk, add_digits, greet), (6, 3, 1, 1), k=rng.choice((0, 0, 0, 1, 1, 2, 4)))
    return [message for exchange in exchanges for message in exchange(rng)]


# Each task, with its share of the training chats.
TASKS: dict[str, tuple[Callable[[random.Random], list[Message]], int]] = {
    "greet": (greet, 2),
    "small_talk": (small_talk, 4),
    "take_note": (take_note, 2),
    "add_digits": (add_digits, 8),
    "copy": (copy, 25),
    "recall_code": (partial(recall, subject="code"), 30),
    "recall_name": (partial(recall, subject="name"), 7),
    "call_tool": (call_tool, 12),
    "read_tool_result": (read_tool_result, 10),
}


def make_chat(rng: random.Random, task: str) -> Chat:
    messages = side_turns(rng) if rng.random() < 0.5 else []
    if rng.random() < 0.04:
        messages += read_tool_result(rng)
    messages += TASKS[task][0](rng)
    if rng.random() < 0.2:
        messages.insert(0, {"role": "system", "content": rng.choice(("You are a helpful assistant.", filler(rng)))})

    called = {call["function"]["name"] for message in messages for call in message.get("tool_calls", ())}
    spare_chance = 0.25 if called else 0.02
    tools = [tool_schema(rng, name) for name in TOOLS if name in called or rng.random() < spare_chance]
    rng.shuffle(tools)

    thinking = rng.random() < 0.5
    # Not every client sends the reasoning of earlier steps back.
    echoes_reasoning = thinking and rng.random() < 0.5
    for message in messages:
        if "reasoning_content" in message and not (thinking if message is messages[-1] else echoes_reasoning):
            message["reasoning_content"] = ""
    return Chat(messages, tools, thinking)


def random_chat(rng: random.Random) -> Chat:
    return make_chat(rng, rng.choices(list(TASKS), [share for _, share in TASKS.values()])[0])
