"""The requests whose replies are recorded."""

from typing import NamedTuple

from tests.released.models import END, byte_token

PROMPT = "The cat sat on the mat and the other cat sat on abcd abcd in the café"  # longer than the windows
MESSAGES = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": PROMPT}]
# The temperature is given because dialects differ in their defaults.
PLAIN = {"seed": 7, "max_tokens": 16, "temperature": 1.0}


class Case(NamedTuple):
    """A `control`, and the `setup` in which it changes the reply."""

    control: dict
    setup: dict = {}  # noqa: RUF012

    @property
    def fields(self):
        return PLAIN | self.setup | self.control


def ids(text):
    return [byte_token(character) for character in text]


LETTERS = {"allowed_token_ids": ids("abc"), "temperature": 2.0}  # so that tokens and phrases repeat
EAGER_TO_END = {"logit_bias": {str(END): 12}}
SPECIAL_TOKEN = {"logit_bias": {"1": 8}}
STOP = {"stop": ["ab", "ba", "cb", "ca"]}
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Paris", "第五项"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 99},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOL = {"name": "weather", "description": "The forecast", "parameters": SCHEMA}
NO_PADDING = {"max_tokens": 80, "logit_bias": {str(token): -20 for token in ids(" \t\n\r")}}
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}

CASES = {
    "plain": Case({}),
    "seed": Case({"seed": 2**63 - 1}),
    "greedy": Case({"temperature": 0}),
    "temperature": Case({"temperature": 0.3}),
    "top_k": Case({"top_k": 5}),
    "top_p": Case({"top_p": 0.3}),
    "min_p": Case({"min_p": 0.5}),
    "repetition_penalty": Case({"repetition_penalty": 30.0}, LETTERS),
    "repetition_scope": Case(
        {"repetition_scope": "reply"},
        {"repetition_penalty": 30.0, "allowed_token_ids": ids("TfmbdrXYZ"), "temperature": 0.3},
    ),
    "frequency_penalty": Case({"frequency_penalty": 1.5}, LETTERS),
    "presence_penalty": Case({"presence_penalty": -2.0}, {"temperature": 0.5}),
    "logit_bias": Case({"logit_bias": {str(byte_token("a")): 4.5, str(byte_token("b")): 3}}),
    "ban": Case({"logit_bias": [[byte_token("a"), False], [byte_token("b"), -100]]}, LETTERS),
    "ban_scripts": Case({"ban_scripts": ["Latin", "Han"]}),
    "allowed_token_ids": Case({"allowed_token_ids": ids("abc")}),
    "bad_words": Case({"bad_words": ["ab", "ba", "cc"]}, LETTERS),
    "stop": Case(STOP, LETTERS),
    "include_stop_str": Case({"include_stop_str_in_output": True}, LETTERS | STOP),
    "stop_token_ids": Case({"stop_token_ids": ids("bc")}, LETTERS),
    "min_tokens": Case({"min_tokens": 6}, EAGER_TO_END),
    "ignore_eos": Case({"ignore_eos": True}, EAGER_TO_END),
    "special_tokens": Case({"skip_special_tokens": False}, SPECIAL_TOKEN),
    "truncated_prompt": Case({"truncate_prompt_tokens": 9}),
    "continuation": Case({"completion_token_ids": ids("abcab")}, LETTERS | {"frequency_penalty": 0.5}),
    "regex": Case({"structured_outputs": {"regex": r"[a-f]{4}-\d{3}(é|第)"}}),
    "choice": Case({"structured_outputs": {"choice": ["the cat", "the mat", "abcd"]}}),
    "lark": Case({"structured_outputs": {"grammar": 'start: "(" /[a-z]{2,5}/ ("," start)? ")"'}}),
    "json_schema": Case({"structured_outputs": {"json": SCHEMA}}, NO_PADDING),
    "everything": Case(
        {"temperature": 1.4, "top_k": 60, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.3}
        | {"frequency_penalty": 0.4, "presence_penalty": 0.3, "logit_bias": {"100": 2}, "bad_words": ["e"]}
    ),
    "n": Case({"n": 3}),
    "prompt_logprobs": Case({"prompt_logprobs": 2}),
}
CHAT_CASES = {
    "tool_call": Case(
        {"tool_choice": "required", "parallel_tool_calls": False},
        NO_PADDING | {"tools": [{"type": "function", "function": TOOL}], "max_tokens": 120},
    ),
    "reasoning_share": Case(THINKING),
    "reasoning_budget": Case({"reasoning_max_tokens": 5}, THINKING),
}

MARKED = Case({"max_tokens": 40})
MARKED_REPEATS = Case({"max_tokens": 40}, {"allowed_token_ids": ids("ab"), "temperature": 2.0})
