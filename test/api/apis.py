"""The three conversation APIs through their official clients, behind one interface. The clients validate strictly."""

import json
from dataclasses import dataclass, field
from typing import Any

import anthropic
import openai

from harness import PATIENCE_SECONDS, Daemon


@dataclass
class Reply:
    reasoning: str = ""
    text: str = ""
    calls: list[tuple[str, Any]] = field(default_factory=list)  # arguments that are not whole stay a string
    finish: str = "stop"  # or "calls" or "length"
    call_ids: list[str] = field(default_factory=list, compare=False)
    history: list[Any] = field(default_factory=list, compare=False)  # what a client sends back
    raw: Any = field(default=None, compare=False, repr=False)


def user(content: object) -> dict[str, Any]:
    return {"role": "user", "content": content}


def _arguments(spelled: str) -> Any:
    try:
        return json.loads(spelled)
    except ValueError:
        return spelled


class Api:
    """`tools` are {name, description, parameters}. Further fields go into the body as they are."""

    bad_request: type[Exception] = openai.BadRequestError

    def __init__(self, daemon: Daemon, streams: bool) -> None:
        self.daemon, self.streams = daemon, streams

    def ask(self, history: Any, tools: Any = (), thinking: bool = False, max_tokens: int = 400, **fields: Any) -> Reply:
        history = [user(history)] if isinstance(history, str) else history
        return self._ask(history, tools, thinking, max_tokens, {"temperature": 0, **fields})

    def _ask(self, history: Any, tools: Any, thinking: bool, max_tokens: int, body: Any) -> Reply:
        raise NotImplementedError


class Chat(Api):
    def _ask(self, history: Any, tools: Any, thinking: bool, max_tokens: int, body: Any) -> Reply:
        completions = self.daemon.client.chat.completions
        request: Any = {"model": self.daemon.model, "messages": history, "max_completion_tokens": max_tokens}
        request["tools"] = [{"type": "function", "function": tool} for tool in tools] or openai.omit
        request |= {"reasoning_effort": "high" if thinking else "none", "extra_body": body}
        whole: Any
        if self.streams:
            with completions.stream(**request, stream_options={"include_usage": True}) as events:
                whole = events.until_done().current_completion_snapshot
        else:
            whole = completions.create(**request)
        choice = whole.choices[0]
        calls = choice.message.tool_calls or []
        return Reply(
            getattr(choice.message, "reasoning", None) or "",
            choice.message.content or "",
            [(call.function.name, _arguments(call.function.arguments)) for call in calls],
            choice.finish_reason.removeprefix("tool_"),
            [call.id for call in calls],
            [choice.message],
            whole,
        )

    def results(self, reply: Reply, *texts: str) -> list[Any]:
        pairs = zip(reply.call_ids, texts, strict=True)
        return [{"role": "tool", "tool_call_id": id_, "content": text} for id_, text in pairs]

    def choice(self, name: str) -> Any:
        """The tool_choice for "none", "required" or a tool's name."""
        return name if name in ("none", "required") else {"type": "function", "function": {"name": name}}

    def single_call(self) -> Any:
        return {"parallel_tool_calls": False}

    def format(self, schema: Any) -> Any:
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}


class Responses(Chat):
    def _stream(self, request: Any) -> Any:
        with self.daemon.client.responses.stream(**request) as stream:
            events: Any = list(stream)
        whole = events[-1].response
        assert [event.sequence_number for event in events] == list(range(len(events)))
        for index, item in enumerate(whole.output):
            own = [event for event in events if getattr(event, "output_index", None) == index]
            spelled = getattr(item, "arguments", None) or getattr(item, "input", None) or item.content[0].text
            assert "".join(event.delta for event in own if event.type.endswith(".delta")) == spelled
            assert (own[0].type, own[-1].type) == ("response.output_item.added", "response.output_item.done")
            assert own[0].item.id == own[-1].item.id == item.id
        return whole

    def _ask(self, history: Any, tools: Any, thinking: bool, max_tokens: int, body: Any) -> Reply:
        request: Any = {"model": self.daemon.model, "input": history, "max_output_tokens": max_tokens}
        request["tools"] = [{"type": "function", **tool} for tool in tools]
        request |= {"reasoning": {"effort": "high" if thinking else "none"}, "extra_body": body}
        whole = self._stream(request) if self.streams else self.daemon.client.responses.create(**request)
        calls = [item for item in whole.output if item.type == "function_call"]
        return Reply(
            "".join(item.content[0].text for item in whole.output if item.type == "reasoning"),
            whole.output_text,
            [(call.name, _arguments(call.arguments)) for call in calls],
            {"incomplete": "length", "completed": "calls" if calls else "stop"}[whole.status],
            [call.call_id for call in calls],
            list(whole.output),
            whole,
        )

    def results(self, reply: Reply, *texts: str) -> list[Any]:
        pairs = zip(reply.call_ids, texts, strict=True)
        return [{"type": "function_call_output", "call_id": id_, "output": text} for id_, text in pairs]

    def choice(self, name: str) -> Any:
        return name if name in ("none", "required") else {"type": "function", "name": name}

    def format(self, schema: Any) -> Any:
        return {"text": {"format": {"type": "json_schema", "name": "reply", "schema": schema}}}


def anthropic_client(daemon: Daemon) -> anthropic.Anthropic:
    return anthropic.Anthropic(
        base_url=daemon.url,
        api_key="unused",
        max_retries=0,
        timeout=PATIENCE_SECONDS,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    )


class Messages(Api):
    bad_request = anthropic.BadRequestError

    def _ask(self, history: Any, tools: Any, thinking: bool, max_tokens: int, body: Any) -> Reply:
        request: Any = {"model": self.daemon.model, "messages": history, "max_tokens": max_tokens, "extra_body": body}
        request["tools"] = [{key.replace("parameters", "input_schema"): tool[key] for key in tool} for tool in tools]
        request["thinking"] = {"type": "adaptive" if thinking else "disabled"}
        whole: Any
        with anthropic_client(self.daemon) as client:
            if self.streams:
                with client.messages.stream(**request) as events:
                    whole = events.get_final_message()
            else:
                whole = client.messages.create(**request)
        calls = [block for block in whole.content if block.type == "tool_use"]
        finishes = {"end_turn": "stop", "stop_sequence": "stop", "tool_use": "calls", "max_tokens": "length"}
        return Reply(
            "".join(block.thinking for block in whole.content if block.type == "thinking"),
            "".join(block.text for block in whole.content if block.type == "text"),
            [(call.name, call.input) for call in calls],
            finishes[whole.stop_reason],
            [call.id for call in calls],
            [{"role": "assistant", "content": whole.content}],
            whole,
        )

    def results(self, reply: Reply, *texts: str) -> list[Any]:
        pairs = zip(reply.call_ids, texts, strict=True)
        return [user([{"type": "tool_result", "tool_use_id": id_, "content": text} for id_, text in pairs])]

    def choice(self, name: str) -> Any:
        modes = {"none": {"type": "none"}, "required": {"type": "any"}}
        return modes.get(name, {"type": "tool", "name": name})

    def single_call(self) -> Any:
        return {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}

    def format(self, schema: Any) -> Any:
        return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}


WAYS = {
    f"{api.__name__.lower()}-{'streamed' if streams else 'whole'}": (api, streams)
    for api in (Chat, Responses, Messages)
    for streams in (False, True)
}
