"""Check that a real model's sampled replies fit their JSON schemas, and continue unchanged after a cut.

    python -m benchmarks.structured_replies [MODEL]

Exits with 1 if one does not.
"""

import json
import random
import sys
from collections import Counter
from typing import Any

import jsonschema

from harness.schemas import SCHEMAS
from sameseed import LLM, Reply
from sameseed.core.settings import DEFAULT_MODEL

REPLIES_FOR_EACH_SCHEMA = 20


def verdict(reply: Reply, schema: dict[str, Any]) -> str:
    if reply.finish_reason == "length":
        return "length"
    try:
        jsonschema.validate(json.loads(reply.text), schema)
    except (ValueError, jsonschema.ValidationError):
        return "invalid"
    return "valid"


def check(llm: LLM, schema: dict[str, Any], rng: random.Random) -> Counter[str]:
    messages = [{"role": "user", "content": f"Make up an example of this JSON schema: {json.dumps(schema)}"}]
    options = {"structured_outputs": {"json": schema}, "max_tokens": 64, "repetition_penalty": 1.1}
    counts: Counter[str] = Counter()
    for whole in llm.chat(messages, seed=0, n=REPLIES_FOR_EACH_SCHEMA, **options):
        given = whole.token_ids[: rng.randrange(len(whole.token_ids))]
        (rest,) = llm.chat(messages, seed=whole.seed, completion_token_ids=given, **options)
        same = given + rest.token_ids == whole.token_ids and whole.text.endswith(rest.text)
        counts.update([verdict(whole, schema), "unchanged" if same else "changed"])
    return counts


def main(model: str = DEFAULT_MODEL) -> int:
    llm, rng = LLM(model, max_model_len=512, speculate=4), random.Random(0)
    total: Counter[str] = Counter()
    for name, schema in SCHEMAS.items():
        counts = check(llm, schema, rng)
        print(f"{name:12} {dict(counts)}")
        total += counts
    print(f"{'all':12} {dict(total)}")
    return bool(total["invalid"] or total["changed"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
