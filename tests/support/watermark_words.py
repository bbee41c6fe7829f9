"""Fixed vectors of the watermark's noise, which the detector and every kernel set must give."""

import pytest

each_known_word = pytest.mark.parametrize(
    ("key", "context", "token", "word"),
    [
        (42, [1, 2, 3, 4], 7, 425429266),
        (42, [1, 2, 3, 4], 8, 2706218805),
        (42, [-1, -1, -1, -1], 0, 4197411589),
        (42, [-1, -1, 7], 5, 4189984020),
        (42, [9], 151935, 258273342),
        (2**64 - 1, [1, 2, 3, 4, 5, 6], 1000, 805286218),
    ],
)
