"""llguidance's error messages, cut down to what a client can use."""

import re

MAX_ERROR_LENGTH = 400


def explain(error: str) -> str:
    """An llguidance error without the grammar and parser state that follow it."""
    return brief(re.split(r"\n +\d+ \| |\n<state>", error)[0])


def brief(message: str) -> str:
    """Shorten a message by cutting its middle, since its reason often follows a long quoted pattern."""
    message, half = " ".join(message.split()), MAX_ERROR_LENGTH // 2
    return message if len(message) <= MAX_ERROR_LENGTH else f"{message[:half]} ... {message[-half:]}"
