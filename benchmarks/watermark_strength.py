"""The watermark detector's p-values on a real model's text, and its false positive rate.

    python -m benchmarks.watermark_strength [--chart docs/watermark-strength.svg]

Exits with 1 if a criterion is missed.
"""

import argparse
import itertools
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from sameseed import LLM
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.settings import DEFAULT_MODEL, Settings
from sameseed.core.watermark import Detector

KEY = 42
LENGTHS = (10, 20, 30, 50, 75, 100, 150, 200)
STRONG_P = 1e-6
SEQUENCES = 1000
TASKS = ("Write a short story about {}.", "Write an essay about {}.")
TOPICS = (
    *("a lighthouse", "an old bicycle", "the first snow", "a night market", "learning to swim"),
    *("a lost letter", "bees", "a long train journey", "a family recipe", "the desert"),
)
CASES = (("gumbel", 1.0), ("dual_key_gumbel", 1.0), ("gumbel", 0.5))


class Experiment:
    def __init__(self, model: str, folder: Path) -> None:
        self.model, self.key_file = model, folder / "key"
        self.tokenizer = open_checkpoint(model).load_tokenizer()

    def settings(self, key: int, algorithm: str) -> dict[str, Any]:
        self.key_file.write_text(str(key))
        return {"watermark_key_file": str(self.key_file), "watermark_algorithm": algorithm}

    def detector(self, key: int, algorithm: str = "gumbel") -> Detector:
        return Detector(Settings(**self.settings(key, algorithm)))

    def replies(self, algorithm: str, **options: Any) -> list[list[int]]:
        """One full-length reply to each of the 20 prompts."""
        chats = [[{"role": "user", "content": task.format(topic)}] for task in TASKS for topic in TOPICS]
        prompts = self.tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        llm = LLM(self.model, max_model_len=512, **self.settings(KEY, algorithm))
        replies = llm.generate(prompts, seed=0, min_tokens=LENGTHS[-1], max_tokens=LENGTHS[-1], **options)
        return [reply.token_ids for reply in replies]

    def p_value(self, detector: Detector, tokens: list[int]) -> float:
        text = self.tokenizer.decode(tokens, skip_special_tokens=True)
        return detector.detect_text(text, self.tokenizer).p_value

    def strength(self, replies: list[list[int]], algorithm: str) -> np.ndarray:
        """The p-values, as an array of shape [lengths, replies]."""
        detector = self.detector(KEY, algorithm)
        return np.array([[self.p_value(detector, reply[:length]) for reply in replies] for length in LENGTHS])

    def under_other_keys(self, replies: list[list[int]], algorithm: str) -> np.ndarray:
        """A fresh key for each sequence, so that sequences which share phrases are still independent."""
        rng, sequences = random.Random(0), itertools.islice(itertools.cycle(replies), SEQUENCES)
        return np.array(
            [self.p_value(self.detector(rng.getrandbits(64), algorithm), ids) for ids in sequences]
        )


def report_strength(label: str, p_values: np.ndarray) -> None:
    print(f"\n{label}\n  tokens  median p  p <= 0.01  p < {STRONG_P:g}")
    for length, row in zip(LENGTHS, p_values, strict=True):
        print(f"  {length:6}  {np.median(row):8.0e}  {(row <= 0.01).sum():9}  {(row < STRONG_P).sum():9}")


def report_false_alarms(label: str, p_values: np.ndarray) -> bool:
    flagged, uniform = int((p_values <= 0.01).sum()), stats.kstest(p_values, "uniform").pvalue
    print(f"{label}: {flagged} of {len(p_values)} flagged; test of uniformity, p = {uniform:.2f}")
    return bool(stats.binomtest(flagged, len(p_values), 0.01).pvalue > 0.01)


def draw(curves: dict[str, np.ndarray], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for label, p_values in curves.items():
        low, median, high = np.percentile(-np.log10(p_values.clip(1e-300)), [10, 50, 90], axis=1)
        axes.plot(LENGTHS, median, marker="o", markersize=3, label=label)
        axes.fill_between(LENGTHS, low, high, alpha=0.15)
    axes.axhline(2, color="black", linestyle=":", linewidth=1, label="flagged above this (p = 0.01)")
    axes.set(xlabel="Tokens in the text", ylabel="-log10 p", xlim=(0, LENGTHS[-1]))
    axes.set_title("Median of 20 replies, with the 10th to 90th percentile", fontsize=10)
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None})


def measure(experiment: Experiment, chart: Path | None) -> bool:
    curves, passed = {}, []
    for algorithm, temperature in CASES:
        replies, label = (
            experiment.replies(algorithm, temperature=temperature),
            f"{algorithm}, temperature {temperature}",
        )
        curves[label] = experiment.strength(replies, algorithm)
        report_strength(label, curves[label])
        if temperature == 1:
            passed.append((curves[label][-1] < STRONG_P).sum() >= 19)
            passed.append(
                report_false_alarms("  wrong keys", experiment.under_other_keys(replies, algorithm))
            )
    unmarked = experiment.replies("gumbel", temperature=1, watermarking=False)
    curves["no mark"] = experiment.strength(unmarked, "gumbel")
    report_strength("no mark", curves["no mark"])
    passed.append(report_false_alarms("  any key", experiment.under_other_keys(unmarked, "gumbel")))
    if chart:
        draw(curves, chart)
    return all(passed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--chart", type=Path, help="where to draw strength against length")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        passed = measure(Experiment(arguments.model, Path(folder)), arguments.chart)
    print("\nAll criteria are met." if passed else "\nA criterion is missed.")
    return not passed


if __name__ == "__main__":
    sys.exit(main())
