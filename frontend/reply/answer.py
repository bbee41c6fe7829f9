"""Assembles the engine's outputs into replies, as segments that any dialect can write."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from sameseed.core.errors import RequestError
from sameseed.core.messages import Finish, Logprob, Output, Request
from sameseed.core.tokens.scanner import LENGTH
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.frontend.chat.calls import CallReader, ReplyParts, ToolCall
from sameseed.frontend.planning.plan import RequestPlan
from sameseed.frontend.reply.renderer import Delta, Renderer


@dataclass
class Segment:
    """A streamed chunk or a whole reply. Its ids match its text, so a client can continue after it."""

    text: str = ""
    reasoning: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    first: bool = False
    last: bool = False

    @staticmethod
    def join(segments: list["Segment"]) -> "Segment":
        return Segment(
            "".join(segment.text for segment in segments),
            "".join(segment.reasoning for segment in segments),
            [token for segment in segments for token in segment.token_ids],
            [logprob for segment in segments for logprob in segment.logprobs],
            [call for segment in segments for call in segment.calls],
            any(segment.first for segment in segments),
            any(segment.last for segment in segments),
        )


class Choice:
    """The state of one reply: one of the `n` choices of one prompt."""

    def __init__(self, index: int, request: Request, plan: RequestPlan, vocabulary: Vocabulary) -> None:
        self.index, self.request = index, request
        self.prompt = plan.query.prompts[index // plan.query.options.n]
        self.finish: Finish | None = None
        self.prompt_logprobs: list[Logprob] = []
        self.watermarked = False
        self.tokens = self.cached_tokens = self.accepted_drafts = self.rejected_drafts = 0

        conversation = plan.query.conversation
        self._shows_reasoning = conversation is not None and conversation.include_reasoning
        self._renderer = Renderer(
            request,
            vocabulary,
            include_stop_str_in_output=plan.query.options.include_stop_str_in_output,
            split_reasoning=conversation is not None,
        )
        self._calls = None
        if plan.tool_format:
            self._calls = CallReader(plan.tool_format, plan.tool_schemas, request)
            if request.reply:  # what the earlier response held is read, but not returned again
                self._take_calls(self._renderer.given, self._renderer.finish or LENGTH)
        self._logprobs: list[Logprob] = []  # of the tokens that the renderer holds back
        self._held: list[Segment] = []  # text that may turn out to be part of a tool call
        self._segments: list[Segment] = []
        self._begun = False

    @property
    def finish_reason(self) -> str | None:
        if self.finish and self.finish.reason == "stop" and self._calls and self._calls.count:
            return "tool_calls"
        return self.finish.reason if self.finish else None

    @property
    def stop_reason(self) -> int | str | None:
        return self.finish.matched if self.finish else None

    @property
    def reasoning_tokens(self) -> int:
        return self._renderer.reasoning_tokens

    @property
    def reasoning_capped(self) -> bool:
        return self._renderer.reasoning_capped

    def whole(self) -> Segment:
        """All segments that `push` has returned so far, joined."""
        self._segments = [Segment.join(self._segments)]  # some streams ask after every token
        return self._segments[0]

    def forget(self) -> None:
        """Free what has been written. `whole` must not be called afterwards."""
        self._segments, self.prompt_logprobs = [], []

    def push(self, output: Output) -> Segment | None:
        """Take the next output, and return what may now be sent."""
        self._count(output)
        self._held.append(self._render(output))
        if self._calls and self._calls.holding and not self.finish:
            return None
        segment, self._held = Segment.join(self._held), []
        segment.first = not self._begun
        if not (segment.token_ids or segment.text or segment.last):
            return None
        self._begun = True
        self._segments.append(segment)
        return segment

    def _count(self, output: Output) -> None:
        self.finish = output.finish
        self.prompt_logprobs = self.prompt_logprobs or output.prompt_logprobs
        self.cached_tokens = self.cached_tokens or output.cached_tokens
        self.watermarked |= output.watermarked
        self.tokens += len(output.tokens)
        self.accepted_drafts += output.accepted_drafts
        self.rejected_drafts += output.rejected_drafts

    def _render(self, output: Output) -> Segment:
        last = output.finish is not None
        delta = self._renderer.push(output.tokens, last)
        waiting, released = self._logprobs + output.logprobs, len(delta.token_ids)
        self._logprobs = waiting[released:]
        text, reasoning, calls = self._take_calls(delta, output.finish)
        reasoning = reasoning if self._shows_reasoning else ""
        return Segment(text, reasoning, delta.token_ids, waiting[:released], calls, last=last)

    def _take_calls(self, delta: Delta, finish: Finish | None) -> ReplyParts:
        if self._calls is None:
            return ReplyParts(delta.text, delta.reasoning, [])
        # Only the real character can tell whether the text before it is part of a call.
        in_reasoning = self._renderer.in_reasoning
        text_end, reasoning_end = ("", delta.cut_character) if in_reasoning else (delta.cut_character, "")
        parts = self._calls.push(
            delta.text.removesuffix(text_end),
            delta.reasoning.removesuffix(reasoning_end),
            in_reasoning,
            finish,
        )
        if self._calls.holding:
            return parts
        return ReplyParts(parts.text + text_end, parts.reasoning + reasoning_end, parts.calls)


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    reply_tokens: int
    reasoning_tokens: int
    accepted_drafts: int
    rejected_drafts: int


class Answer:
    """All choices of all prompts of one query."""

    def __init__(self, plan: RequestPlan, vocabulary: Vocabulary) -> None:
        self.id = (
            f"{plan.request_id}-{plan.requests[0].seed}"  # some clients keep only the id, so add the seed
        )
        self.fingerprint = ""  # known once an engine has admitted the requests
        self.unenforced_keywords = plan.unenforced_keywords
        self.choices = [
            Choice(index, request, plan, vocabulary) for index, request in enumerate(plan.requests)
        ]
        self._unfinished = {choice.request.id: choice for choice in self.choices}
        self._first_choices = self.choices[:: plan.query.options.n]

    @property
    def done(self) -> bool:
        return not self._unfinished

    def push(self, outputs: Iterable[Output]) -> Iterator[tuple[Choice, Segment]]:
        """Yield the segments that may be sent. Raises `RequestError` at an output that reports a failure."""
        for output in outputs:
            choice = self._unfinished[output.id]
            segment = choice.push(output)
            if output.finish:
                del self._unfinished[output.id]
            if segment:
                yield choice, segment
            if failure := output.failure:
                raise RequestError(failure.message, failure.param, failure.status)

    def absorb(self, outputs: Iterable[Output]) -> None:
        """`push` without the segments, for a response that is not streamed."""
        for _ in self.push(outputs):
            pass

    def usage(self) -> Usage:
        """A prompt counts once, however many choices it has. `completion_token_ids` count as prompt."""
        return Usage(
            sum(len(choice.request.prompt) + len(choice.request.reply) for choice in self._first_choices),
            sum(choice.cached_tokens for choice in self._first_choices),
            sum(choice.tokens for choice in self.choices),
            sum(choice.reasoning_tokens for choice in self.choices),
            sum(choice.accepted_drafts for choice in self.choices),
            sum(choice.rejected_drafts for choice in self.choices),
        )
