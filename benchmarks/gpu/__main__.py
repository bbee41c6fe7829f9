"""Prints the tables. It needs torch, Triton, safetensors and transformers, and about 32 GB on the card."""

from collections.abc import Iterable

import torch

from benchmarks.gpu.measures import Bench, Result
from benchmarks.gpu.workload import Scale
from sameseed.kernels.gpu import TritonKernels
from sameseed.kernels.interface import Kernels
from sameseed.workers.model.loader import load_decoder
from sameseed.workers.model.weights import RandomWeights


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU, and torch finds none.")
    kernels = TritonKernels("cuda")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {kernels.arithmetic}")
    report(kernels, Scale())


def report(kernels: Kernels, scale: Scale) -> None:
    torch.manual_seed(0)
    weights = RandomWeights(scale.dtype, kernels.device)
    bench = Bench(load_decoder(scale.spec, weights, kernels, max(scale.context, scale.prompt)), scale)
    print_table("Matmul", "cuBLAS", bench.matmul())
    print_table("Attention", "SDPA", bench.attention())
    print_table(f"Sampler, {scale.sequences} rows", "transformers", bench.sampler())
    print_table(f"Step, {scale.context} tokens of context", "bandwidth floor", bench.step())


def print_table(title: str, peer: str, results: Iterable[Result]) -> None:
    print(f"\n| {title} | sameseed, us | {peer}, us | Ratio | Target |\n|---|---|---|---|---|")
    for result in results:
        ratio = result.seconds / result.peer_seconds
        target = (
            f"{result.target:.2f}: {'met' if ratio <= result.target else 'MISSED'}" if result.target else ""
        )
        times = f"{result.seconds * 1e6:.1f} | {result.peer_seconds * 1e6:.1f}"
        print(f"| {result.case} | {times} | {ratio:.3f} | {target} |", flush=True)


if __name__ == "__main__":
    main()
