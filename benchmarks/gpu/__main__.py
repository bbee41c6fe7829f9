"""Runs each part in a process of its own, so that a crash or a time-out loses only that part."""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

KERNELS = ["kernels float32", "kernels float16", "kernels bfloat16", "kernels full size"]
PROMISES = ["promise", *(f"promise {kind}" for kind in ("4-bit", "experts", "hybrid", "gpt-oss", "Gemma 4"))]
# Each stage's parts run side by side, within its share of the time. Timings get the card to themselves.
STAGES = [
    (0.05, ["machine"]),
    (0.40, [*KERNELS, *PROMISES, "stress", "released bits"]),
    (0.13, ["tiles"]),
    (0.10, ["peers"]),
    (0.20, ["engine"]),
    (0.12, ["engine 4-bit"]),
]
PARTS = [part for _, parts in STAGES for part in parts]
ERROR_LINES = 15


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--seconds", type=float, default=520, help="for the whole report")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, in Triton's interpreter")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, metavar="PART")
    options = parser.parse_args()

    deadline, failed = time.monotonic(), []
    with options.output.open("w") as report, ThreadPoolExecutor(os.cpu_count()) as pool:

        def write(text: str) -> None:
            print(text, flush=True)
            print(text, file=report, flush=True)

        write("# GPU report" + (", at toy sizes in the interpreter" if options.toy else ""))
        for share, stage in STAGES:
            parts = [part for part in stage if part in options.only]
            deadline += share * options.seconds  # what a stage leaves goes to the next
            sections = pool.map(partial(run_part, deadline=deadline, toy=options.toy), parts)
            for part, (passed, text) in zip(parts, sections, strict=True):
                write(text)
                failed += [] if passed else [part]
        write(f"\n{len(options.only)} of {len(PARTS)} parts ran.")
        write(f"FAILED: {', '.join(failed)}." if failed else "All passed.")
    sys.exit(bool(failed))


def run_part(part: str, deadline: float, toy: bool) -> tuple[bool, str]:
    """Whether it passed, and its section of the report."""
    start = time.monotonic()
    command = [sys.executable, "-u", "-m", "benchmarks.gpu.parts", part]
    environment = os.environ | {"TRITON_INTERPRET": str(int(toy))}
    try:
        done = subprocess.run(command, env=environment, capture_output=True, timeout=deadline - start)
        output, errors, verdict = done.stdout, done.stderr, "FAILED" if done.returncode else "passed"
    except subprocess.TimeoutExpired as late:
        output, errors, verdict = late.stdout or b"", late.stderr or b"", "FAILED by running out of time"
    section = f"\n## {part}: {verdict} ({time.monotonic() - start:.0f} s)\n{output.decode(errors='replace')}"
    if verdict != "passed":
        section += "".join(
            f"\n    {line}" for line in errors.decode(errors="replace").splitlines()[-ERROR_LINES:]
        )
    return verdict == "passed", section.rstrip()


if __name__ == "__main__":
    main()
