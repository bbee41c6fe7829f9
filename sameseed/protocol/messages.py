"""`core.messages` under its path in release 0.1.0, for rolling updates. See `deployments/calls.py`."""

from sameseed.core.messages import Failure, Finish, Logprob, Output, PackedBias, Reasoning, Request, Sampling

__all__ = ["Failure", "Finish", "Logprob", "Output", "PackedBias", "Reasoning", "Request", "Sampling"]
