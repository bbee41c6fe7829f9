"""Compile a grammar in a child process first, so that a bad one cannot crash or stall the server.

llguidance follows references by recursion, so a long enough chain of them overflows its stack, and some
long patterns escape its limits on time. Neither can be caught in the same process.

The child runs this file as a script, which therefore imports nothing of ours.
"""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

SURVIVED = b"survived"
CPU_SECONDS = 4
STACK_BYTES = 2 << 20  # a quarter of a thread's usual stack, so that what passes here is safe there


def survives(grammar: str) -> bool:
    child = subprocess.run([sys.executable, "-P", __file__], input=grammar.encode(), capture_output=True)
    if child.returncode > 0:
        raise RuntimeError(f"the trial of a grammar failed: {child.stderr.decode(errors='replace')}")
    return child.stdout == SURVIVED  # a parent that ignores SIGCHLD sees status 0 even after a crash


def _compile(grammar: str) -> None:
    from llguidance import LLMatcher, LLTokenizer

    if not LLMatcher.validate_grammar(grammar):
        LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()


def _main() -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_compile, sys.stdin.buffer.read().decode()).result()
    sys.stdout.buffer.write(SURVIVED)


if __name__ == "__main__":
    _main()
