"""Scopes: where a setting is accepted, and what depends on its value. `sameseed serve` accepts them all."""

from enum import Flag, auto


class Scope(Flag):
    LLM = auto()  # accepted by `LLM(...)`
    BATCH = auto()  # accepted by `sameseed batch`
    SERVE_CONFIG = auto()  # accepted by the application that a Ray Serve config file builds
    CHECK = auto()  # a flag of `sameseed check`

    # An ingress builds engine requests from it, so it may call only engines that have the same value.
    PLANNING = auto()
    FINGERPRINT = auto()  # it can change a reply, so it is part of `system_fingerprint`
    SECRET = auto()  # error messages never show its value
