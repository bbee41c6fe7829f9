"""From a query in any dialect to the engine's requests."""
