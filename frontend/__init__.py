"""Turns request bodies into engine requests, and engine outputs into responses. No torch and no Ray."""
