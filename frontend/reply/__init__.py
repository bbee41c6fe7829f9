"""From the engine's outputs to a reply's text, reasoning and tool calls."""
