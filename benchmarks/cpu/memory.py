"""What loading a model adds to a process's memory, against the size of its weight files."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import psutil

from benchmarks.rounds import Figures
from sameseed.core.checkpoint import open_checkpoint
from sameseed.kernels.cpu import NumbaKernels
from sameseed.workers.model.configs import spec_of
from sameseed.workers.model.loader import load_decoder
from sameseed.workers.model.weights import WeightFiles


def measure(model: str) -> dict[str, Figures]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return {"MB": fresh.submit(_load, model).result()}


def _load(model: str) -> Figures:
    checkpoint = open_checkpoint(model, weights=True)
    spec, files, process = spec_of(checkpoint), checkpoint.weight_files(), psutil.Process()
    before = process.memory_info().rss
    _held = load_decoder(spec, WeightFiles(files), NumbaKernels(1), checkpoint.context_length())
    return {
        "weight files": sum(file.stat().st_size for file in files) / 1e6,
        "resident memory added": (process.memory_info().rss - before) / 1e6,
    }
