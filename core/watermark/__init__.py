"""The watermark's keys and its detector. The sampler kernels apply the watermark."""

from sameseed.core.watermark.detector import Detection, Detector, detect_watermark
from sameseed.core.watermark.keys import read_keys

__all__ = ["Detection", "Detector", "detect_watermark", "read_keys"]
