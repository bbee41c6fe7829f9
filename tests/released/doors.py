"""Each generating route: how it spells a request, and what it reports of a whole or streamed reply."""

from collections.abc import Callable
from typing import NamedTuple

from tests.released.cases import MESSAGES, PROMPT
from tests.released.record import summary


class Door(NamedTuple):
    prompt_kind: str  # the method of `LLM` whose recorded replies it must give
    body: Callable  # from the fields of a case
    read: Callable  # from a reply's events, of which an unstreamed reply has one, to its choices
    lacks: tuple = ()  # the cases that it cannot express


def _by_choice(events):
    choices = [choice for event in events for choice in event["choices"]]
    indexes = sorted({choice["index"] for choice in choices})
    return [[choice for choice in choices if choice["index"] == index] for index in indexes]


def _read_completion(events):
    return [
        summary(
            ids=[token for chunk in chunks for token in chunk["token_ids"]],
            finish=chunks[-1]["finish_reason"],
            text="".join(chunk["text"] for chunk in chunks),
            logprobs=[value for chunk in chunks for value in chunk["logprobs"]["token_logprobs"]],
        )
        for chunks in _by_choice(events)
    ]


def _read_chat(events):
    choices = []
    for chunks in _by_choice(events):
        messages = [chunk.get("delta") or chunk["message"] for chunk in chunks]
        calls = [call for message in messages for call in message.get("tool_calls", [])]
        choices.append(
            summary(
                ids=[token for chunk in chunks for token in chunk["token_ids"]],
                finish=chunks[-1]["finish_reason"],
                text="".join(message["content"] or "" for message in messages),
                reasoning="".join(message.get("reasoning", "") for message in messages),
                calls=[
                    [call["id"], call["function"]["name"], call["function"]["arguments"]] for call in calls
                ],
                logprobs=[entry["logprob"] for chunk in chunks for entry in chunk["logprobs"]["content"]],
            )
        )
    return choices


def _responses_body(fields):
    body = fields | {"input": MESSAGES, "include": ["message.output_text.logprobs"]}
    if "tools" in fields:
        body["tools"] = [{"type": "function"} | tool["function"] for tool in fields["tools"]]
    return body


def _read_response(events):
    response = events[-1].get("response", events[-1])
    parts = [part for item in response["output"] for part in item.get("content", [])]
    calls = [item for item in response["output"] if item["type"] == "function_call"]
    texts = {
        kind: "".join(part["text"] for part in parts if part["type"] == kind)
        for kind in ("output_text", "reasoning_text")
    }
    if len(events) > 1:
        for kind, text in texts.items():
            assert (
                "".join(each["delta"] for each in events if each["type"] == f"response.{kind}.delta") == text
            )
    # Logprobs are in the message, which a reply of only reasoning or calls lacks.
    logprobs = [entry["logprob"] for part in parts for entry in part.get("logprobs", [])]
    return [
        summary(
            ids=response["token_ids"],
            text=texts["output_text"],
            reasoning=texts["reasoning_text"],
            calls=[[call["call_id"], call["name"], call["arguments"]] for call in calls],
            **({"logprobs": logprobs} if texts["output_text"] else {}),
        )
    ]


def _read_sglang(events):
    results = events[0] if isinstance(events[0], list) else events
    # Each event of a stream repeats its choice's whole reply so far.
    latest = {
        result["meta_info"]["seed"]: result for result in sorted(results, key=lambda r: r.get("index", 0))
    }
    return [
        summary(
            ids=result["output_ids"],
            finish=result["meta_info"]["finish_reason"]["type"],
            text=result["text"],
            logprobs=[value for value, _, _ in result["meta_info"]["output_token_logprobs"]],
        )
        for result in latest.values()
    ]


def _triton_body(fields):
    wanted = {"exclude_input_in_output": True, "return_finish_reason": True}
    return {"text_input": PROMPT, "parameters": fields | wanted}


def _read_triton(events):
    return [
        summary(
            ids=[token for event in events for token in event["token_ids"]],
            finish=events[-1]["finish_reason"],
            text="".join(event["text_output"] for event in events),
        )
    ]


TRITON = "/v2/models/ensemble/generate"
DOORS = {
    "/v1/completions": Door(
        "generate", lambda fields: fields | {"prompt": PROMPT, "logprobs": 0}, _read_completion
    ),
    "/v1/chat/completions": Door(
        "chat", lambda fields: fields | {"messages": MESSAGES, "logprobs": True}, _read_chat
    ),
    "/v1/responses": Door("chat", _responses_body, _read_response, ("n", "prompt_logprobs")),
    "/generate": Door(
        "generate",
        lambda fields: {"text": PROMPT, "sampling_params": fields, "return_logprob": True},
        _read_sglang,
        ("prompt_logprobs",),
    ),
    TRITON: Door("generate", _triton_body, _read_triton, ("n", "prompt_logprobs")),
}
