"""The parts of a layer: a mixer, which looks at earlier tokens, and feed-forwards, which do not."""
