"""The error for a config that we cannot serve."""

from sameseed.core.checkpoint.files import CONFIG
from sameseed.core.errors import SetupError


def refusal(field: str, problem: str) -> SetupError:
    return SetupError(f"{CONFIG}: {field}: {problem}")
