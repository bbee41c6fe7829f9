"""The Python API: the engine in this process, without Ray."""

import os
import warnings
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, Self

from sameseed.core.errors import RequestError
from sameseed.core.settings import DEFAULT_MODEL, Scope
from sameseed.core.settings.configuration import make_settings, refuse_outside
from sameseed.llm.call import CLOSED, Call
from sameseed.llm.host import Host, refuse_a_forked_child
from sameseed.llm.keywords import Each, Messages, Part, read_conversations, read_prompts, split, unknown_in
from sameseed.llm.progress import show_progress
from sameseed.llm.reply import Reply

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["LLM", "Reply"]


class LLM:
    """A model, loaded with the server's `settings`. Its methods take the HTTP API's fields as keywords.

    Any thread may call them. A wrong request raises `RequestError`, and a wrong setting, adapter or
    weight `SetupError`.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **settings: Any) -> None:
        refuse_a_forked_child()
        checked = make_settings(model=os.fspath(model), **settings)
        refuse_outside(checked, Scope.LLM, "in LLM, which is one engine with no server")
        self._open_host: Host | None = Host(checked)

    @property
    def system_fingerprint(self) -> str:
        """That of a reply to a call without `model`, under the present weights."""
        return self._host.fingerprint

    def generate(
        self,
        prompts: str | Sequence[int] | Sequence[str | Sequence[int]],
        *,
        each: Each | None = None,
        **options: Any,
    ) -> list[Reply]:
        """Complete one prompt or several, as text or ids. Each gets `n` replies, in the prompts' order.

        `each` has a mapping for every prompt, whose fields replace those of `options`.
        """
        return self._answer(read_prompts(self._host.model, prompts, options), each)

    def chat(
        self, messages: Messages | Sequence[Messages], *, each: Each | None = None, **options: Any
    ) -> list[Reply]:
        """Answer one conversation or several, as `generate` does prompts."""
        return self._answer(read_conversations(self._host.model, messages, options), each)

    def stream(self, prompt: str | Sequence[int] | Messages, **options: Any) -> Generator[Reply, None, None]:
        """Yield the pieces of one reply to a prompt or a conversation. Closing the generator cancels it."""
        is_chat = isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping)
        part = (read_conversations if is_chat else read_prompts)(self._host.model, prompt, options)
        if len(part.prompts) > 1 or part.options.n > 1:
            field = "n" if part.options.n > 1 else part.prompt_field
            raise RequestError(f"stream gives one reply, and {field} asks for several.", field)
        _warn_of("Unknown fields", unknown_in([part]), stacklevel=3)
        return self._pieces(part)

    def load_adapter(self, name: str, folder: str | os.PathLike[str]) -> None:
        """Let calls pick a PEFT adapter by `model=name`. It replaces any adapter of that name."""
        self._host.load_adapter(name, os.fspath(folder))

    def unload_adapter(self, name: str) -> None:
        """Calls that have begun keep the adapter until they end."""
        self._host.unload_adapter(name)

    def update_weights(
        self, weights: "str | os.PathLike[str] | Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]"
    ) -> None:
        """Take a folder's weights, or replace some by name, as in transformers' `named_parameters()`.

        Running calls first finish on the old weights, and later ones wait for the new.
        """
        self._host.update_weights(weights)

    def close(self) -> None:
        """End the calls that are running, and free the model's memory."""
        host, self._open_host = self._open_host, None
        if host:
            host.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _host(self) -> Host:
        if (host := self._open_host) is None:
            raise RuntimeError(CLOSED)
        return host

    def _answer(self, shared: Part, each: Each | None) -> list[Reply]:
        parts = [shared] if each is None else split(self._host.model, shared, each)
        _warn_of("Unknown fields", unknown_in(parts), stacklevel=4)
        with closing(Call(parts, streamed=False)) as call:  # after Ctrl-C, this takes it out of the engine
            self._host.start(call)
            show_progress(call)
            replies = call.replies()
        _warn_of("Schema keywords that are not enforced", call.unenforced_keywords, stacklevel=4)
        return replies

    def _pieces(self, part: Part) -> Generator[Reply, None, None]:
        with closing(Call([part], streamed=True)) as call:
            self._host.start(call)
            yield from call.pieces()
        _warn_of("Schema keywords that are not enforced", call.unenforced_keywords, stacklevel=3)


def _warn_of(kind: str, names: list[str], stacklevel: int) -> None:
    if names:
        warnings.warn(f"{kind}: {', '.join(names)}", stacklevel=stacklevel)
