"""The CPU sampler: from logits to a token and its logprobs."""
