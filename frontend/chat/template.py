"""Renders a conversation to prompt text with the model's chat template."""

import inspect
import json
import logging
from pathlib import Path
from typing import Any

import jinja2
import msgspec

from sameseed.core.checkpoint import Checkpoint
from sameseed.core.errors import RequestError, SetupError
from sameseed.core.settings import Settings
from sameseed.frontend.body.wire import Json, check_inner_json, excerpt
from sameseed.frontend.chat.conversation import Conversation, Function
from sameseed.frontend.chat.formats import FORMATS
from sameseed.frontend.chat.history import History, Repair, as_history, repaired
from sameseed.frontend.chat.skeleton import Skeleton
from sameseed.frontend.chat.time_limit import time_limit
from sameseed.frontend.chat.traits import SAMPLE_TOOLS, Traits

logger = logging.getLogger(__name__)

_SAMPLE = "4711"  # a message that no change of case or escaping alters


class ChatTemplate:
    def __init__(self, tokenizer: Any, settings: Settings, checkpoint: Checkpoint) -> None:
        self._tokenizer = tokenizer
        own = _read_setting(settings.chat_template) if settings.chat_template else tokenizer.chat_template
        named = own if isinstance(own, dict) else {"default": own}
        self.source: str | None = named.get("default")
        self._source_with_tools: str = named.get("tool_use") or self.source or ""
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*parameters, "self", "messages", "conversations"}
        self._damage: str | None = None
        if not settings.chat_template:
            self._check_models_own(named, checkpoint)
        elif fault := self._fault(self.source or "", must_show_messages=False):
            raise SetupError(f"chat_template, {fault}")
        self.traits = Traits(self._apply, FORMATS.get(settings.tool_format))

    def reads(self, variable: str) -> bool:
        return variable in (self.source or "")

    def render(self, conversation: Conversation, field: str) -> str:
        if self._damage:
            raise RequestError(f"This model cannot chat: {self._damage}", field)
        if self.source is None:
            raise RequestError("This model has no chat template. Send a prompt, or set chat_template.", field)
        calls = [call.function for message in conversation.messages for call in message.calls]
        check_inner_json([call.arguments for call in calls if isinstance(call.arguments, str)], field)
        history, variables = as_history(conversation.messages, field), self._variables(conversation)
        tools = [self._plain_tool(tool.function) for tool in conversation.tools]
        try:
            with time_limit():
                if tools and (text := self._render_with_list(history, tools, variables, field)):
                    return text
                history = repaired(history, self._repairs_for(history, None, variables, field))
                if tools:
                    history = self._with_tools_in_text(history, tools, conversation.tool_choice == "auto")
                return self._apply(history, None, **variables)
        except RequestError:
            raise
        except Exception as error:  # a template is a program, and may raise anything on odd input
            raise RequestError(f"The chat template refused {field}: {str(error)[:300]}", field) from None

    def _render_with_list(
        self, history: History, tools: list[Json], variables: Json, field: str
    ) -> str | None:
        """None if the template has no place for `tools`, or raises on a schema that it did not expect."""
        if not self.traits.lists_tools:
            return None
        history = repaired(history, self._repairs_for(history, SAMPLE_TOOLS, variables, field))
        try:
            return self._apply(history, tools, **variables)
        except TimeoutError:
            raise
        except Exception:
            self._apply(history, SAMPLE_TOOLS, **variables)  # which raises if the fault is the history's
            return None

    def _apply(self, history: History, tools: list[Json] | None, **variables: Any) -> str:
        if not (source := self._source_with_tools if tools else self.source):
            raise LookupError("there is no template")  # transformers would fall back on the model's own
        text: str = self._tokenizer.apply_chat_template(
            history, tools=tools, chat_template=source, tokenize=False, **variables
        )
        return text

    def _repairs_for(
        self, history: History, tools: list[Json] | None, variables: Json, field: str
    ) -> list[Repair]:
        """The first plan under which the template shows all of the history."""
        plans = self.traits.plans
        is_plain = all(each["role"] in ("user", "assistant") and "tool_calls" not in each for each in history)
        if is_plain or not self.traits.shows_messages:
            return plans[0]
        skeleton, lost = Skeleton(history), None
        for plan in plans:
            try:
                text = self._apply(repaired(skeleton.history, plan), tools, **variables)
            except TimeoutError:
                raise
            except Exception:
                continue
            if (lost := skeleton.first_lost(text)) is None:
                return plan
        if lost is None:
            return plans[0]  # it raised each time, and will say why for the real history
        role = excerpt(history[lost]["role"])
        raise RequestError(
            f"This model's chat template would leave out {field}[{lost}], of role {role}.", field
        )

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
            variables |= self._effort_variables(effort)
        variables |= conversation.chat_template_kwargs
        if self.traits.switch and "enable_thinking" in variables:
            variables.setdefault(self.traits.switch, variables["enable_thinking"])
        return variables

    def _effort_variables(self, effort: str) -> Json:
        efforts, switch = self.traits.efforts, {"enable_thinking": effort != "none"}
        if effort in efforts or not efforts:
            return switch | {"reasoning_effort": effort}
        if effort == "none":
            return switch  # the budget of 0 does the rest
        message = (
            f"This model's chat template takes a reasoning_effort of {', '.join(efforts)}, not {effort}."
        )
        raise RequestError(message, "reasoning_effort")

    def _plain_tool(self, function: Function) -> Json:
        described = msgspec.to_builtins(function)
        described.pop("strict", None)  # it selects a grammar, and does not belong in the prompt
        if self.traits.needs_tool_details:
            described.setdefault("description", "")
            described["parameters"] = described.get("parameters") or {"type": "object", "properties": {}}
        return {"type": "function", "function": described}

    def _with_tools_in_text(self, history: History, tools: list[Json], with_example: bool) -> History:
        """Under a grammar, the model needs no example of a call."""
        functions, example = [tool["function"] for tool in tools], ""
        if with_example and (tool_format := self.traits.tool_format):
            call = tool_format.write([("function_name", {"argument": "value"})]).strip()
            example = f"To call a function, write:\n{call}\n\n"
        if self.traits.lists_tools_of_system_message:
            if history[0]["role"] != "system":
                history = [{"role": "system", "content": ""}, *history]
            first = history[0] | {"content": example + history[0]["content"], "tools": _dump(functions)}
        else:
            listing = "These functions can be called:\n" + "\n".join(map(_dump, functions))
            first = history[0] | {"content": f"{listing}\n\n{example}{history[0]['content']}"}
        return [first, *history[1:]]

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


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
