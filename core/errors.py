"""The two ways in which we refuse: a request, or a start."""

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
    """A model, a setting or the machine prevents the start. The message is one line."""
