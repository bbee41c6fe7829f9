"""The child process in which `trial` compiles grammars. It is run as a script, and imports nothing of ours.

Its arguments are the CPU seconds that one grammar may take, and the bytes that the process may allocate. A
grammar that passes either cap, or overflows the stack, kills the process with a signal.
"""

import os
import pickle
import re
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import gbnf_to_lark

STACK_BYTES = 2 << 20  # a quarter of a thread's usual stack, so that what passes here is safe there
BYTES = LLTokenizer("byte")
MAX_TOKEN_ID = 1 << 21  # above that of any vocabulary


class NamedTokens:
    """A vocabulary of single bytes, and of every token that a grammar names as `<name>` or `<[id]>`."""

    bos_token_id = None
    eos_token_id = 256

    def __init__(self, grammar: str) -> None:
        names = sorted({"<end>", *re.findall(r"<[^<>\s]+>", grammar)})
        ids = [int(id_) for name in names if name[1] == "[" for id_ in re.findall("[0-9]+", name)]
        self.tokens = [bytes([byte]) for byte in range(256)] + [name.encode() for name in names]
        self.special_token_ids = list(range(256, len(self.tokens)))
        self.tokens += [b""] * max((id_ for id_ in ids if id_ < MAX_TOKEN_ID), default=0)

    def __call__(self, data: bytes) -> list[int]:
        return list(data)


def from_gbnf(text: str) -> tuple[str, str]:
    """The same grammar in Lark, and an error."""
    try:
        return gbnf_to_lark(text), ""
    except MemoryError:
        raise
    except Exception as error:  # the converter raises bare Exceptions
        return "", str(error) or type(error).__name__


def check(grammar: str) -> tuple[str, str]:
    """No text, and an error. One that depends on the vocabulary is left for the engine to find."""
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if failed:
        return "", messages[0]
    # An unknown token would end the compilation early, and so hide what the rest of it costs.
    tokenizer = LLTokenizer(TokenizerWrapper(NamedTokens(grammar))) if "<" in grammar else BYTES
    LLMatcher(tokenizer, grammar, log_level=0).compute_bitmask()
    return "", ""


def unsupported(schemas: str) -> tuple[str, str]:
    """Those of some JSON schemas, one on each line, that llguidance refuses. Then no error."""
    grammars = {line: LLMatcher.grammar_from_lark(f"start: %json {line}") for line in schemas.splitlines()}
    refused = [line for line in grammars if LLMatcher.validate_grammar_with_warnings(grammars[line])[0]]
    return "\n".join(refused), ""


def serve(seconds: float) -> None:
    """Answer each job from the parent, until the parent closes the pipe or dies."""
    jobs = {"from_gbnf": from_gbnf, "check": check, "unsupported": unsupported}
    with suppress(EOFError, BrokenPipeError):
        while True:
            job, text = pickle.load(sys.stdin.buffer)
            signal.setitimer(signal.ITIMER_PROF, seconds)
            pickle.dump(jobs[job](text), sys.stdout.buffer)
            sys.stdout.buffer.flush()


def main(seconds: float, memory: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # a child inherits an ignored or blocked signal
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    threading.stack_size(STACK_BYTES)
    try:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(serve, seconds).result()
    except MemoryError:
        os.abort()


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
