"""The two errors that users see: a refused request, and a failed startup."""

from http import HTTPStatus


class RequestError(ValueError):
    """One request cannot be served. `param` names the field at fault, if there is one."""

    def __init__(
        self,
        message: str,
        param: str | None = None,
        status: int = HTTPStatus.BAD_REQUEST,
        code: str | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.status = int(status)
        self.code = code


class SetupError(ValueError):
    """Startup failed because of the model, a setting or the machine. The message is one line."""
