"""Conversations: from messages and tools to a prompt, and from a reply back to tool calls."""
