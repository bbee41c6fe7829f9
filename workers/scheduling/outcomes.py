"""From a step's sampler rows to each sequence's new tokens and its output."""

from http import HTTPStatus

from sameseed.core.errors import RequestError
from sameseed.core.messages import Failure, Logprob, Output
from sameseed.kernels.operands import NO_TOKEN_LEFT, NONE, NOT_FINITE
from sameseed.workers.scheduling.sequence import Sequence
from sameseed.workers.scheduling.work import Work
from sameseed.workers.steps import Results


def advance(work: Work, results: Results) -> Output | None:
    """Apply a sequence's rows to it. There is no output in the middle of a prompt."""
    sequence = work.sequence
    sequence.sampled_row = None
    output = Output(id=sequence.request.id)
    try:
        for row in range(work.first_row, work.first_row + len(work.scored)):
            _token(results, row)
            sequence.prompt_logprobs.append(_logprob(results, row, sequence.request.prompt_logprobs or 0))
        if work.positions.stop < sequence.goal:
            return None
        _extend(work, results, work.first_row + len(work.scored), output)
    except RequestError as error:
        output.failure = _failure(error)
    return _completed(sequence, output)


def finished(sequence: Sequence) -> Output:
    return _completed(sequence, Output(id=sequence.request.id))


def failed(sequence: Sequence, error: RequestError) -> Output:
    return Output(id=sequence.request.id, failure=_failure(error))


def _extend(work: Work, results: Results, first_row: int, output: Output) -> None:
    """Take the rows' tokens up to the first that differs from its draft, which later rows relied on."""
    sequence, alternatives = work.sequence, work.sequence.request.logprobs
    for depth in range(len(work.restrictions)):
        row = first_row + depth
        token = _token(results, row)
        sequence.rules.push(token)
        sequence.tokens.append(token)
        output.tokens.append(token)
        output.watermarked |= bool(results.marked[row])
        if alternatives is not None:
            output.logprobs.append(_logprob(results, row, alternatives))
        if depth == len(work.drafts) or token != work.drafts[depth]:
            break
        output.accepted_drafts += 1
    if work.drafts:
        sequence.computed += output.accepted_drafts
        sequence.drafter.learn(output.accepted_drafts)
        output.rejected_drafts = len(work.drafts) - output.accepted_drafts


def _token(results: Results, row: int) -> int:
    token = results.tokens[row]
    if token == NO_TOKEN_LEFT:
        raise RequestError("the request's bans and constraints leave no token to choose")
    if token == NOT_FINITE:
        raise RequestError(
            "the model gave a logit that is not finite", status=HTTPStatus.INTERNAL_SERVER_ERROR
        )
    return token


def _logprob(results: Results, row: int, alternatives: int) -> Logprob:
    tokens, values = results.top_tokens[row, :alternatives], results.top_logprobs[row, :alternatives]
    top = [pair for pair in zip(tokens.tolist(), values.tolist(), strict=True) if pair[0] != NONE]
    return Logprob(float(results.logprobs[row]), int(results.ranks[row]), top)


def _completed(sequence: Sequence, output: Output) -> Output:
    if output.failure is None:
        output.finish = sequence.rules.finish
    if not sequence.answered:
        sequence.answered = True
        output.prompt_logprobs, output.cached_tokens = sequence.prompt_logprobs, sequence.cached_tokens
    return output


def _failure(error: RequestError) -> Failure:
    return Failure(error.message, error.param, error.status)
