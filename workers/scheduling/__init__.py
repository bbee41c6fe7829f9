"""Which sequences compute which tokens in a step, and the slots and KV pages that they hold."""
