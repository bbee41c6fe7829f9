"""GGUF files, whose header holds the model's config, tokenizer and chat template."""
