"""What a client meant by a field that we do not know."""

import difflib
from collections.abc import Collection

# Our names, and what other servers and libraries call the same thing. Spelling alone would mislead here.
_OTHER_NAMES = {
    "custom_id": "id uid uuid key index idx record_id",
    "max_tokens": "n_predict num_predict max_new_tokens max_output_tokens max_length max_gen_len",
    "min_tokens": "min_new_tokens min_length",
    "n": "n_cmpl num_samples num_generations candidate_count",
    "seed": "random_seed sampling_seed",
    "stop": "stop_sequences stop_strings stop_words antiprompt",
    "repetition_penalty": "repeat_penalty rep_pen",
    "logprobs": "n_probs",
    "structured_outputs": "grammar json_schema regex ebnf",
    "response_format": "format",
    "return_token_ids": "return_tokens",
    "bad_words": "banned_strings",
}
_OUR_NAME = {theirs: ours for ours, names in _OTHER_NAMES.items() for theirs in names.split()}


def did_you_mean(name: str, known: Collection[str]) -> str:
    """A question that names one of the `known` fields, or nothing if none is close."""
    lower = name[:80].lower()
    if (ours := _OUR_NAME.get(lower)) is not None:
        close = [ours] if ours in known else []
    else:
        close = difflib.get_close_matches(lower, set(known) - {name}, n=1, cutoff=0.7)
    return f"Did you mean {close[0]}?" if close else ""
