"""A model's files from the hub, or from the hub's local cache when that will do."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

import httpx2
from huggingface_hub import (
    HfApi,
    errors,
    get_cached_repo_tree,
    get_session,
    hf_hub_url,
    hf_raise_for_status,
    snapshot_download,
)
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from sameseed.core.checkpoint.files import ADAPTER_CONFIG, one_line
from sameseed.core.errors import SetupError

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

# Seconds to wait for the hub's first answer, with and without a cached copy to fall back on.
TIMEOUT_IF_CACHED, TIMEOUT = 5.0, 30.0
PATIENCE = 360.0  # seconds of retries; the hub counts its rate limits over five minutes
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 15.0


def fetch(model: str, revision: str | None, files: Sequence[str], suffices: Callable[[Path], bool]) -> Path:
    """The cache's folder for `revision`, with those of `files` that the model has.

    The cache usually keeps the hub's list of a commit's files, which tells whether it is complete. Without
    that list, it is used only if the hub fails and `suffices` accepts it.
    """
    return _patiently(model, revision, lambda: _fetch_once(model, revision, list(files), suffices))


def file_sizes(model: str, folder: Path) -> dict[str, int]:
    """The files of the commit that `fetch` gave. Without the hub's list, only the cached ones."""
    try:
        return {file.path: file.size for file in get_cached_repo_tree(model, revision=folder.name)}
    except errors.CachedRepoTreeNotFoundError:
        paths = filter(Path.is_file, folder.rglob("*"))
        return {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths}


def peek(model: str, commit: str, file: str, read: Callable[[Iterator[bytes]], Result]) -> Result:
    """Download only as much of a file as `read` takes, and keep none of it."""

    def attempt() -> Result:
        url, headers = hf_hub_url(model, file, revision=commit), build_hf_headers()
        with get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=TIMEOUT
        ) as reply:
            hf_raise_for_status(reply)
            return read(reply.iter_bytes())

    return _patiently(model, commit, attempt)


def _patiently(model: str, revision: str | None, attempt: Callable[[], Result]) -> Result:
    deadline, pause = time.monotonic() + PATIENCE, FIRST_PAUSE
    while True:
        try:
            return attempt()
        except SetupError:
            raise
        except Exception as error:  # the hub's errors have no common base
            if not _may_pass(error) or time.monotonic() + pause > deadline:
                raise SetupError(f"model {model!r} {_explanation(error, revision)}") from error
            logger.warning("The hub failed for %s. Trying again in %g s: %s", model, pause, _reason(error))
        time.sleep(pause)
        pause = min(2 * pause, LONGEST_PAUSE)


def _fetch_once(model: str, revision: str | None, files: list[str], suffices: Callable[[Path], bool]) -> Path:
    cached = _cached(model, revision, files)
    complete = cached if cached and _is_listed(model, cached.name) else None
    if complete and complete.name == revision:  # a commit never changes
        return complete
    fallback = complete or (cached if cached and suffices(cached) else None)
    try:
        # snapshot_download asks this too, but would wait for ever for the answer.
        timeout = TIMEOUT_IF_CACHED if fallback else TIMEOUT
        commit = HfApi().model_info(model, revision=revision, timeout=timeout).sha
        if complete and complete.name == commit:
            return complete
        with _no_progress_bars():
            # The adapter's config is only reported, so a cache that lacks it still counts as complete.
            # If no file is asked for, any small one gives the commit its folder.
            patterns = [*(files or [".gitattributes"]), ADAPTER_CONFIG]
            return Path(snapshot_download(model, revision=revision, allow_patterns=patterns))
    except Exception as error:
        if fallback is None or isinstance(error, errors.RevisionNotFoundError):
            raise
        if not isinstance(error, errors.OfflineModeIsEnabled):
            logger.warning("The hub failed for %s. Using the cached files: %s", model, _reason(error))
        return fallback


def _cached(model: str, revision: str | None, files: list[str]) -> Path | None:
    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=files, local_files_only=True))
    except errors.LocalEntryNotFoundError:
        return None


def _is_listed(model: str, commit: str) -> bool:
    try:
        return bool(get_cached_repo_tree(model, revision=commit))
    except errors.CachedRepoTreeNotFoundError:
        return False


def _may_pass(error: BaseException) -> bool:
    """Whether the hub is busy or failing. A refused connection or unknown host is more likely a mistake."""
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        return status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR
    if isinstance(error, httpx2.TimeoutException | httpx2.ReadError | httpx2.RemoteProtocolError):
        return True
    return error.__cause__ is not None and _may_pass(error.__cause__)


def _explanation(error: Exception, revision: str | None) -> str:
    match error:
        case errors.GatedRepoError():
            return "is gated: ask for access on the hub and set HF_TOKEN"
        case errors.RevisionNotFoundError():
            return f"has no revision {revision!r}"
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return "is neither a folder nor a model on the hub"
    return f"is not a folder and cannot be downloaded: {_reason(error)}"


def _reason(error: Exception) -> str:
    return one_line(error.__cause__ or error)


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    with ExitStack() as stack:
        if not are_progress_bars_disabled():
            disable_progress_bars()
            stack.callback(enable_progress_bars)
        yield
