"""Real chat templates, and a whole chat request served by a scripted model."""

import functools
import importlib.util
import json
from pathlib import Path

import msgspec

from harness.tokenizers import byte_level_tokenizer
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.messages import Output
from sameseed.core.settings import Settings
from sameseed.frontend.chat.conversation import Conversation
from sameseed.frontend.planning.model import ServedModel
from sameseed.frontend.planning.plan import make_plan
from sameseed.frontend.planning.query import Query, RequestOptions
from sameseed.frontend.reply.answer import Answer
from sameseed.workers.rules import Rules

# Importing trl would import torch. The templates for training are altered.
_FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
REAL_TEMPLATES = sorted(path.stem for path in _FOLDER.glob("*.jinja") if "_training" not in path.stem)

# The families' markers, which are special tokens or ordinary ones as in their own tokenizers.
ENDS = ("<|im_end|>", "<|eot_id|>", "<|return|>", "<turn|>", "<｜end▁of▁sentence｜>", "</assistant>")
SPECIAL = (
    *ENDS,
    *("<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>"),
    *("<|turn>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", '<|"|>'),
    *("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]", "<|python_tag|>", "<|eom_id|>"),
    *("<|assistant|>", "<|observation|>", "<|tool_call_start|>", "<|tool_call_end|>", "｜DSML｜"),
)
ADDED = (
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<｜Assistant｜>",
    "<｜tool▁calls▁begin｜>",
    "\n\n",
)


def real_template(name):
    return (_FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def family_tokenizer(**options):
    tokenizer = byte_level_tokenizer(added=ADDED, special=SPECIAL, **options)
    tokenizer.bos_token = "<|endoftext|>"
    return tokenizer


class Chats:
    """The frontend and the engine's rules, under one chat template."""

    def __init__(self, checkpoint, template, **settings):
        self.model = ServedModel(Settings(chat_template=template, **settings), checkpoint)
        self.vocabulary = self.model.vocabulary

    def plan(self, messages, **fields):
        fields |= {"messages": messages, "seed": 1}
        query = Query(
            [msgspec.convert(fields, Conversation)], msgspec.convert(fields, RequestOptions), "messages"
        )
        return make_plan(query, None, self.model, "r")

    def prompt(self, messages, **fields):
        return self.model.template.render(
            msgspec.convert(fields | {"messages": messages}, Conversation), "messages"
        )

    def encode(self, text):
        return self.model.encode(text, False, "text")

    def reply(self, messages, wishes, *, chunk=1, **fields):
        """The choice of a model that writes `wishes`, which must be allowed, wherever no token is forced."""
        plan = self.plan(messages, **fields)
        rules, wishes = Rules(plan.requests[0], self.vocabulary), self.encode(wishes)
        tokens, wishes = [], wishes[len(plan.requests[0].reply) :]
        while rules.finish is None:
            (restriction,) = rules.restrictions()
            token = wishes[0] if restriction.forced is None else restriction.forced
            assert restriction.allows(token), f"{self.decode(tokens)!r} cannot go on {self.decode(wishes)!r}"
            wishes = wishes[token == wishes[0] :]
            tokens.append(token)
            rules.push(token)
        return self.read(plan, tokens, rules.finish, chunk)

    def read(self, plan, tokens, finish, chunk=1):
        answer, id_ = Answer(plan, self.vocabulary), plan.requests[0].id
        answer.absorb(
            Output(id=id_, tokens=tokens[start : start + chunk]) for start in range(0, len(tokens), chunk)
        )
        answer.absorb([Output(id=id_, finish=finish)])
        return answer.choices[0]

    def decode(self, tokens):
        return self.vocabulary.decode(tokens, skip_special_tokens=False)


def chats_by_template(folder):
    """A function that takes a real template's name or a template's text, and settings."""
    tokenizer = family_tokenizer()
    tokenizer.save_pretrained(folder)
    config = {"vocab_size": len(tokenizer), "max_position_embeddings": 1 << 17}
    config["eos_token_id"] = tokenizer.convert_tokens_to_ids(ENDS)
    (folder / "config.json").write_text(json.dumps(config))
    checkpoint = open_checkpoint(str(folder))

    @functools.cache
    def under(template, **settings):
        source = real_template(template) if template in REAL_TEMPLATES else template
        return Chats(checkpoint, source, **settings)

    return under


def calls_of(choice):
    return [(call.name, msgspec.json.decode(call.arguments)) for call in choice.whole().calls]


def tool(name, parameters, **more):
    return {
        "type": "function",
        "function": {"name": name, "description": "Acts", "parameters": parameters} | more,
    }


def exchange(calls, content="", **more):
    """The assistant's calls, and their results."""
    made = [
        {"id": f"abcdefgh{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"Result {call['id']}"} for call in made
    ]
    return [{"role": "assistant", "content": content, "tool_calls": made} | more, *results]
