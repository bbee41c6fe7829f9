"""The two halves of a layer: a mixer, which looks at earlier tokens, and a feed-forward, which does not."""
