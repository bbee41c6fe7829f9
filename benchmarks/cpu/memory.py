"""What loading a model adds to a process's memory, against the size of its weight files."""

import importlib
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from benchmarks.rounds import Figures
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.settings.configuration import make_settings
from sameseed.workers.model.configs import spec_of
from sameseed.workers.startup import load_model


def measure(model: str, settings: dict[str, object]) -> dict[str, Figures]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return {"MB": fresh.submit(_load, model, settings).result()}


def _load(model: str, settings: dict[str, object]) -> Figures:
    checkpoint, process = open_checkpoint(model, weights=True), psutil.Process()
    spec_of(checkpoint), importlib.import_module("sameseed.kernels.cpu")  # their imports are not the weights
    before = process.memory_info().rss
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    _held = load_model(make_settings(**settings), checkpoint, checkpoint.context_length())
    peak = 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])
    return {
        "weight files": sum(file.stat().st_size for file in checkpoint.weight_files()) / 1e6,
        "resident memory added": (process.memory_info().rss - before) / 1e6,
        "at the peak": (peak - before) / 1e6,
    }
