"""What was recorded. `replies.jsonl` has a line for each case: ids, and digests of text and logprobs."""

import hashlib
import json
import os
from pathlib import Path

import yaml

FILES = Path(__file__).with_name("files")
NAMES = yaml.safe_load((FILES / "names.yaml").read_text())
SERVE_CONFIG = yaml.safe_load((FILES / "serve.yaml").read_text())
RECORD = Path(__file__).with_name("replies.jsonl")
RELEASED = dict(map(json.loads, RECORD.read_text().splitlines()))
DIGESTED = ("text", "reasoning", "logprobs", "alternatives", "prompt_logprobs")


def summary(**parts):
    """One choice, as the record holds it. JSON writes a float exactly, so a digest covers every bit."""
    return {
        name: hashlib.sha256(json.dumps(part).encode()).hexdigest()[:8] if name in DIGESTED and part else part
        for name, part in parts.items()
    }


def assert_released(name, choices):
    """A door is held to the parts that it reports. The record leaves out the empty ones."""
    choices = [{part: value or None for part, value in choice.items()} for choice in choices]
    if name not in RELEASED and os.environ.get("RECORD_NEW_CASES"):
        RELEASED[name] = [{part: value for part, value in choice.items() if value} for choice in choices]
        with RECORD.open("a") as record:
            print(json.dumps([name, RELEASED[name]], separators=(",", ":")), file=record)
    assert name in RELEASED, f"{name} has no recorded reply"
    expected = [{part: choice.get(part) for part in choices[0]} for choice in RELEASED[name]]
    assert choices == expected, f"{name} was {expected}, and is now {choices}"
