"""From a body's bytes to a reply's bytes, on any `Backend`."""
