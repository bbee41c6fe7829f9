"""An LLM inference server where one request has one answer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sameseed.core.errors import RequestError, SetupError
    from sameseed.core.watermark import Detection, detect_watermark
    from sameseed.llm import LLM, Reply

__all__ = ["LLM", "Detection", "Reply", "RequestError", "SetupError", "detect_watermark"]

# Every process imports this package, so each name is loaded only when it is first used.
_HOMES = {
    "LLM": "sameseed.llm",
    "Reply": "sameseed.llm",
    "RequestError": "sameseed.core.errors",
    "SetupError": "sameseed.core.errors",
    "Detection": "sameseed.core.watermark",
    "detect_watermark": "sameseed.core.watermark",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sameseed' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
