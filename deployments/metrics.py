"""Our Prometheus metrics, named like vLLM's where the meaning is the same. Ray puts `ray_` before each."""

from ray.serve.metrics import Counter, Gauge, Histogram

from sameseed.core.messages import EngineStats

PREFIX = "sameseed_"
SECONDS = [0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 60, 180, 600]

# Each entry has a field of `EngineStats`, the metric that reports it, and the metric's description.
GAUGES = {
    "slots_used": ("num_requests_running", "Sequences that hold a slot."),
    "waiting": ("num_requests_waiting", "Sequences that wait for a slot."),
    "slots": ("slots", "Slots in all."),
    "pages_used": ("pages_used", "KV pages that sequences hold."),
    "pages": ("pages", "KV pages in all."),
    "bias_rows_used": ("bias_rows_used", "Distinct bias lists on the device."),
}
TOTALS = [
    ("prompt_tokens", "prompt_tokens", "Prompt tokens admitted."),
    ("reply_tokens", "generation_tokens", "Reply tokens generated."),
    ("prompt_tokens", "prefix_cache_queries", "Prompt tokens sought in the prefix cache."),
    ("cached_tokens", "prefix_cache_hits", "Prompt tokens found in the prefix cache."),
    ("preemptions", "num_preemptions", "Sequences that gave up their pages, to be computed again."),
    ("steps", "steps", "Engine steps."),
]


def bias_normalizations() -> Counter:
    return Counter(PREFIX + "bias_normalizations", "Long bias lists parsed and packed.")


class CallerMetrics:
    def __init__(self) -> None:
        self.resumes = Counter(PREFIX + "resumes", "Requests continued on another replica.")
        self.overloads = Counter(PREFIX + "overloads", "Requests refused with a 429.")
        self.bias_queries = Counter(PREFIX + "bias_cache_queries", "Long bias lists received.")
        self.bias_hits = Counter(PREFIX + "bias_cache_hits", "Long bias lists that the ingress already had.")
        self.bias_normalizations = bias_normalizations()


class EngineMetrics:
    def __init__(self) -> None:
        self._gauges = {field: Gauge(PREFIX + name, text) for field, (name, text) in GAUGES.items()}
        self._totals = [(field, Counter(PREFIX + name, text)) for field, name, text in TOTALS]
        self._usage = Gauge(PREFIX + "kv_cache_usage_perc", "The share of KV pages in use, from 0 to 1.")
        self._reported: EngineStats | None = None
        self._successes = Counter(PREFIX + "request_success", "Finished replies.", ("finished_reason",))
        self._first_token = _seconds("time_to_first_token", "From arrival at the replica to the first token.")
        self._each_token = _seconds("request_time_per_output_token", "A reply's mean time between tokens.")
        self._whole = _seconds("e2e_request_latency", "From arrival at the replica to the last token.")

    def report(self, stats: EngineStats) -> None:
        for field, gauge in self._gauges.items():
            gauge.set(getattr(stats, field))
        self._usage.set(stats.pages_used / stats.pages)
        for field, counter in self._totals:
            if growth := getattr(stats, field) - getattr(self._reported, field, 0):  # `inc(0)` raises
                counter.inc(growth)
        self._reported = stats

    def first_token(self, seconds: float) -> None:
        self._first_token.observe(seconds)

    def finished(self, reason: str, tokens: int, first_seconds: float, seconds: float) -> None:
        self._successes.inc(tags={"finished_reason": reason})
        self._whole.observe(seconds)
        if tokens > 1:
            self._each_token.observe((seconds - first_seconds) / (tokens - 1))


def _seconds(name: str, description: str) -> Histogram:
    return Histogram(f"{PREFIX}{name}_seconds", description, boundaries=SECONDS)
