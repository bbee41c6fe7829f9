"""A dialect is one generation API. It translates a body to a `Query`, and an `Answer` to its JSON."""
