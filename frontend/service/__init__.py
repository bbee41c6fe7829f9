"""The request pipeline, and the `Backend` interface through which it reaches the engines."""
