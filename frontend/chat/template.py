"""Renders a conversation to prompt text with the model's chat template."""

import inspect
import json
import logging
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2
import msgspec

from sameseed.core.checkpoint import Checkpoint
from sameseed.core.errors import RequestError, SetupError
from sameseed.core.settings import Settings
from sameseed.frontend.body.wire import Json, check_inner_json, excerpt
from sameseed.frontend.chat.conversation import Conversation, Message, PastCall, text_of
from sameseed.frontend.chat.formats import FORMATS, HERMES, detect_format
from sameseed.frontend.chat.time_limit import time_limit

logger = logging.getLogger(__name__)

_SAMPLE = "4711"  # a message that no change of case or escaping alters


class ChatTemplate:
    def __init__(self, tokenizer: Any, settings: Settings, checkpoint: Checkpoint) -> None:
        self._tokenizer = tokenizer
        own = _read_setting(settings.chat_template) if settings.chat_template else tokenizer.chat_template
        named = own if isinstance(own, dict) else {"default": own}
        self.source: str | None = named.get("default")
        self._source_with_tools: str = named.get("tool_use") or self.source or ""
        self.has_tools = "tools" in self._source_with_tools
        self.tool_format = FORMATS.get(settings.tool_format) or detect_format(self._source_with_tools)
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*parameters, "self", "messages", "conversations"}
        self._damage: str | None = None
        if not settings.chat_template:
            self._check_models_own(named, checkpoint)
        elif fault := self._fault(self.source or "", must_show_messages=False):
            raise SetupError(f"chat_template, {fault}")

    def reads(self, variable: str) -> bool:
        return variable in (self.source or "")

    def render(self, conversation: Conversation, field: str) -> str:
        if self._damage:
            raise RequestError(f"This model cannot chat: {self._damage}", field)
        if self.source is None:
            raise RequestError("This model has no chat template. Send a prompt, or set chat_template.", field)
        calls = [call.function for message in conversation.messages for call in message.tool_calls or ()]
        check_inner_json([call.arguments for call in calls if isinstance(call.arguments, str)], field)
        messages = [_plain(message, field) for message in conversation.messages]
        tools = [_plain_tool(tool.function) for tool in conversation.tools]
        variables = self._variables(conversation)
        try:
            if not self.has_tools:
                messages, tools = self._spell_out_tools(messages, tools), []
            with time_limit():
                text: str = self._tokenizer.apply_chat_template(
                    messages,
                    tools=tools or None,
                    chat_template=self._source_with_tools if tools else self.source,
                    tokenize=False,
                    **variables,
                )
        except Exception as error:  # a template is a program, and may raise anything on odd input
            raise RequestError(f"The chat template refused {field}: {str(error)[:300]}", field) from None
        return text

    def _variables(self, conversation: Conversation) -> Json:
        continued, opened = conversation.continue_final_message, conversation.add_generation_prompt
        if continued and opened:
            message = "continue_final_message and add_generation_prompt cannot both be true."
            raise RequestError(message, "continue_final_message")
        if reserved := self._reserved & conversation.chat_template_kwargs.keys():
            raise RequestError(
                f"chat_template_kwargs cannot set {excerpt(min(reserved))}.", "chat_template_kwargs"
            )
        if conversation.documents and not self.reads("documents"):
            raise RequestError("This model's chat template has no documents.", "documents")
        variables: Json = {
            "continue_final_message": continued,
            "add_generation_prompt": not continued if opened is None else opened,
            "documents": conversation.documents or None,
        }
        if effort := conversation.reasoning_effort:
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return variables | conversation.chat_template_kwargs

    def _spell_out_tools(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        """Put tools, calls and results in the text, since a template without tools would drop them."""
        tool_format = self.tool_format or HERMES
        for message in messages:
            parts = [message["content"]]
            for call in message.pop("tool_calls", []):
                function = call["function"]
                written = _dump({"name": function["name"], tool_format.arguments_key: function["arguments"]})
                parts += [tool_format.start, written, tool_format.end]
            message["content"] = "\n".join(parts)
        messages = _results_as_user_turns(messages)
        if tools:
            listing = "\n".join(_dump(tool["function"]) for tool in tools)
            messages[0]["content"] = f"These functions can be called:\n{listing}\n\n{messages[0]['content']}"
        return messages

    def _check_models_own(self, named: dict[str, str | None], checkpoint: Checkpoint) -> None:
        """A damaged template only stops chats, since prompts do not need it."""
        for name in ("default", "tool_use"):
            source = named.get(name)
            if source is not None and (fault := self._fault(source, must_show_messages=name == "default")):
                self._damage = f"{checkpoint.template_origin(name)}, {fault}"
                logger.warning(
                    "Chats are refused until chat_template is set: %s/%s", checkpoint.folder, self._damage
                )

    def _fault(self, source: str, *, must_show_messages: bool) -> str | None:
        if not source.strip():
            return "line 1: it is empty."
        sample = [{"role": "user", "content": _SAMPLE}]
        try:
            text = self._tokenizer.apply_chat_template(sample, chat_template=source, tokenize=False)
        except jinja2.TemplateSyntaxError as error:
            return f"line {error.lineno}: {error.message}"
        except Exception:
            return None  # it compiles, and only refuses this sample conversation
        if must_show_messages and _SAMPLE not in text:
            return f"line {len(source.splitlines())}: it ends without having written the messages."
        return None


def _read_setting(setting: str) -> str:
    if "{{" in setting or "{%" in setting:
        return setting
    try:
        return Path(setting).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise SetupError(f"chat_template is neither a Jinja template nor a readable file: {error}") from None


def _plain(message: Message, field: str) -> Json:
    reasoning = message.reasoning or message.reasoning_content
    plain = {
        "role": "system" if message.role == "developer" else message.role,
        "content": text_of(message.content, field),
        "name": message.name,
        "reasoning": reasoning,
        "reasoning_content": reasoning,
        "tool_calls": [_plain_call(call) for call in message.tool_calls or []] or None,
        "tool_call_id": message.tool_call_id,
    }
    return {key: value for key, value in plain.items() if value is not None}


def _results_as_user_turns(messages: list[Json]) -> list[Json]:
    """Merge tool results and adjacent user messages into one turn: some templates need alternating roles."""
    turns: list[Json] = []
    for is_users, group in groupby(messages, lambda message: message["role"] in ("user", "tool")):
        run = list(group)
        if is_users and any(message["role"] == "tool" for message in run):
            said = ["The function returned: " * (each["role"] == "tool") + each["content"] for each in run]
            run = [{"role": "user", "content": "\n\n".join(said)}]
        turns += run
    return turns


def _plain_call(call: PastCall) -> Json:
    """Templates want the arguments as an object, and OpenAI's API has them as a JSON string."""
    arguments: Any = call.function.arguments or {}
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments)
        except (msgspec.DecodeError, RecursionError):
            arguments = call.function.arguments  # the history may hold a model's invalid JSON
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.function.name, "arguments": arguments},
    }


def _plain_tool(function: msgspec.Struct) -> Json:
    described = msgspec.to_builtins(function)
    described.pop("strict", None)  # it selects a grammar, and does not belong in the prompt
    return {"type": "function", "function": described}


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
