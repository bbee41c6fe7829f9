"""The HTTP application. It knows nothing of Ray: a `Backend` runs its requests."""
