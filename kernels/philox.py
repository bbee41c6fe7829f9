"""The constants of the noise, which every kernel set must share. Changing one changes every reply."""

WORD = 0xFFFFFFFF

# Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
ROUNDS = 10
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)

# The purpose of a seeded word, in the counter's third lane.
DRAW = 0
ROUTE = 1

# Domain separators for the watermark's two uses of its key.
CONTEXT_TAG = 0x574D4358
TOKEN_TAG = 0x574D544B
