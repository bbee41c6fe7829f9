"""The formats of batch files: what goes in, and what comes out."""
