"""Renders generated chats with the test model's template, as transformers would."""

import json
from functools import cache

import jinja2

from chats import Chat
from checkpoints import TEST_MODEL


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
    return environment.from_string((TEST_MODEL / "chat_template.jinja").read_text())


def render(chat: Chat) -> str:
    """The whole chat, reply included."""
    return str(_template().render(messages=chat.messages, tools=chat.tools))
