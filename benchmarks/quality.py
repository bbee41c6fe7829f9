"""What each arithmetic and quantization costs: the KL divergence of its predictions from float32's.

The text is Python's language reference, as it comes with the interpreter. Like llama.cpp's llama-perplexity,
this cuts it into chunks and scores the second half of each.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

from benchmarks.rounds import Figures, show
from harness.synthetic import batch_for
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.settings import DEFAULT_MODEL, Settings
from sameseed.workers.model.blocks.base import Inputs
from sameseed.workers.startup import load_model

CHUNK = 512
KL, AGREEMENT = "KL divergence, millinats", "same likeliest token, %"
TEXT = " ".join(" ".join(topics[name] for name in ("objects", "execmodel", "types")).split())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--files", nargs="*", default=[], help="quantized forms of that model")
    parser.add_argument("--llama", nargs=2, metavar=("LLAMA_PERPLEXITY", "UNQUANTIZED_GGUF"))
    parser.add_argument("--chunks", type=int, default=8)
    args = parser.parse_args()

    ids = open_checkpoint(args.model).load_tokenizer().encode(TEXT, add_special_tokens=False)
    chunks = torch.tensor(ids[: args.chunks * CHUNK], dtype=torch.int32).view(args.chunks, CHUNK)
    kinds = {
        "activations: bfloat16": Settings(model=args.model, activations="bfloat16"),
        "quantize: int8": Settings(model=args.model, quantize="int8"),
        "quantize: int4": Settings(model=args.model, quantize="int4"),
    }
    for file in args.files:
        kinds |= {
            f"{Path(file).name}, {kind}": Settings(model=file, activations=kind)
            for kind in ("int8", "float32")
        }
    exact = logprobs(Settings(model=args.model, activations="float32"), chunks)
    results = {name: distance(exact, logprobs(settings, chunks)) for name, settings in kinds.items()}
    if args.llama:
        results |= llama_distances(*args.llama, args.files, args.chunks)
    show("Against float32", results, transposed=True)


def logprobs(settings: Settings, chunks: Tensor) -> Tensor:
    decoder = load_model(settings, open_checkpoint(settings.model, weights=True), CHUNK)
    batch = batch_for(1, CHUNK, CHUNK, 1, decoder.kernels.device)
    caches, activations = decoder.new_caches(lambda _: len(batch.pages)), decoder.new_activations(CHUNK)
    scored = torch.arange(CHUNK // 2, CHUNK - 1, dtype=torch.int32, device=decoder.kernels.device)
    logits = torch.empty(len(chunks), len(scored), decoder.spec.logits, device=decoder.kernels.device)
    for chunk, out in zip(chunks, logits, strict=True):
        batch.tokens.copy_(chunk)
        decoder.read(Inputs({0: batch}), caches, activations)
        decoder.predict(scored, activations, out)
    return logits.flatten(0, 1).log_softmax(dim=1)


def distance(exact: Tensor, other: Tensor) -> Figures:
    return {
        KL: 1000 * float((exact.exp() * (exact - other)).sum(dim=1).mean()),
        AGREEMENT: 100 * float((exact.argmax(dim=1) == other.argmax(dim=1)).float().mean()),
    }


def llama_distances(program: str, unquantized: str, files: list[str], chunks: int) -> dict[str, Figures]:
    """llama.cpp's own measure, against its own run of the unquantized file."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text").write_text(TEXT)
        common = ["-f", f"{folder}/text", "-c", str(CHUNK), "--chunks", str(chunks), "--no-escape"]
        common += ["--kl-divergence-base", f"{folder}/logits"]

        def run(*arguments: str) -> str:
            return subprocess.check_output(
                [program, *common, *arguments], stderr=subprocess.STDOUT, text=True
            )

        run("-m", unquantized)
        reports = {file: run("-m", file, "--kl-divergence") for file in files}
    return {
        f"{Path(file).name}, llama.cpp": {
            KL: 1000 * float(re.findall(r"Mean\s+KLD:\s+([\d.]+)", report)[0]),
            AGREEMENT: float(re.findall(r"Same top p:\s+([\d.]+)", report)[0]),
        }
        for file, report in reports.items()
    }


if __name__ == "__main__":
    main()
