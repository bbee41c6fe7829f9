"""What a call returns."""

from dataclasses import dataclass, field

from sameseed.core.messages import Logprob
from sameseed.frontend.chat.calls import ToolCall
from sameseed.frontend.reply.answer import Choice, Segment


@dataclass(frozen=True)
class Reply:
    """One choice of one prompt, or a piece of one. With `completion_token_ids`, only what follows them."""

    text: str
    token_ids: list[int]
    finish_reason: str | None  # None in every piece but the last
    stop_reason: int | str | None
    seed: int
    prompt_token_ids: list[int]  # of a stream, only in the first piece
    reasoning: str
    reasoning_capped: bool
    tool_calls: list[ToolCall]
    logprobs: list[Logprob]
    prompt_logprobs: list[Logprob]  # from the prompt's second token; likewise only in the first piece
    watermarked: bool
    # Not compared, so that `==` can tell whether two models gave the same reply.
    system_fingerprint: str = field(default="", compare=False)


def reply_of(choice: Choice, segment: Segment, fingerprint: str) -> Reply:
    return Reply(
        text=segment.text,
        token_ids=segment.token_ids,
        finish_reason=choice.finish_reason,
        stop_reason=choice.stop_reason,
        seed=choice.request.seed,
        prompt_token_ids=list(choice.request.prompt) if segment.first else [],
        reasoning=segment.reasoning,
        reasoning_capped=choice.reasoning_capped,
        tool_calls=segment.calls,
        logprobs=segment.logprobs,
        prompt_logprobs=choice.prompt_logprobs if segment.first else [],
        watermarked=choice.watermarked,
        system_fingerprint=fingerprint,
    )
