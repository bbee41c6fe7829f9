"""OpenAI's /v1/completions."""

from msgspec import Struct
from msgspec.structs import replace

from sameseed.core.messages import Logprob
from sameseed.frontend.body.fields import Fields
from sameseed.frontend.body.wire import Json
from sameseed.frontend.dialects.base import Delivery, as_prompts
from sameseed.frontend.dialects.logprobs import Offsets
from sameseed.frontend.dialects.openai import OpenAIDialect, Presentation
from sameseed.frontend.planning.query import Count, Query, RequestOptions, TokenIds
from sameseed.frontend.reply.answer import Choice, Segment


class Prompts(Struct, frozen=True):
    prompt: str | list[Count | str | TokenIds]


class Completions(OpenAIDialect):
    body_types = (Prompts, RequestOptions, Delivery, Presentation)
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _read(self, fields: Fields) -> None:
        super()._read(fields)
        prompts = as_prompts(fields.take(Prompts).prompt, "prompt")
        options = fields.take(RequestOptions, max_tokens=16)
        self._lists_prompt_logprobs = options.prompt_logprobs is not None
        if self.presentation.echo and options.prompt_logprobs is None and not options.completion_token_ids:
            options = replace(options, prompt_logprobs=options.logprobs)
        self.query = Query(prompts, options, allows_empty_reply=self.presentation.echo)
        self._offsets: dict[int, Offsets] = {}
        self._text_lengths: dict[int, int] = {}

    def repeated_text(self, choice: Choice) -> str:
        return self._echo(choice) if self.presentation.echo else ""

    def _choice(self, choice: Choice, segment: Segment) -> Json:
        echo = self._echo(choice) if self.presentation.echo and segment.first else None
        wanted = self.query.options.logprobs is not None
        return {
            "text": (echo or "") + segment.text,
            "logprobs": self._logprobs(choice, segment, echo) if wanted else None,
        }

    def _place_prompt_details(self, envelope: Json, written: Json, choice: Choice) -> None:
        written |= self._prompt_details(choice, self._lists_prompt_logprobs)

    def _logprobs(self, choice: Choice, segment: Segment, echo: str | None) -> Json:
        request = choice.request
        tokens, offsets = segment.token_ids, self._reply_offsets(choice, segment, len(echo or ""))
        logprobs: list[Logprob | None] = [*segment.logprobs]
        if echo is not None and not request.reply:
            tokens = [*request.prompt, *tokens]
            logprobs = [None, *choice.prompt_logprobs, *logprobs]
            offsets = self._echo_offsets(choice, echo) + offsets
        return self.logprobs.for_completion(tokens, logprobs, offsets)

    def _reply_offsets(self, choice: Choice, segment: Segment, start: int) -> list[int]:
        """A token that a stop string has cut off is placed at the end of the text."""
        request, index = choice.request, choice.index
        if segment.first:
            self._offsets[index] = Offsets(self.model.vocabulary.visible(request.skip_special_tokens), start)
            self._offsets[index].advance(request.reply)
            self._text_lengths[index] = self._offsets[index].position
        self._text_lengths[index] += len(segment.text)
        return [min(at, self._text_lengths[index]) for at in self._offsets[index].advance(segment.token_ids)]

    def _echo_offsets(self, choice: Choice, echo: str) -> list[int]:
        """Offsets align at the end, since the echoed text lacks any BOS or space that the tokenizer added."""
        request = choice.request
        hides_special = request.skip_special_tokens and echo != choice.prompt
        counter = Offsets(self.model.vocabulary.visible(hides_special))
        offsets = counter.advance(request.prompt)
        prepended = max(counter.position - len(echo), 0)
        return [max(offset - prepended, 0) for offset in offsets]
