"""Bias lists: from a request's raw JSON to the packed form that the engine reads."""

from sameseed.frontend.bias.combining import BiasCombiner
from sameseed.frontend.bias.parsing import normalize, raw_digest

__all__ = ["BiasCombiner", "normalize", "raw_digest"]
