"""An LLM inference server where one request has one answer."""
