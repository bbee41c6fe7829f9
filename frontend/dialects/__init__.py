"""Each API that we speak, as a translation: its body to a `Query`, and an `Answer` to its JSON."""
