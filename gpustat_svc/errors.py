"""The service's errors."""


class ServiceError(Exception):
    """A call that gets no answer. Both arguments are for the caller's eyes."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def bad_request(message: str) -> ServiceError:
    return ServiceError("BAD_REQUEST", message)


class StartError(Exception):
    """A server cannot start as asked. The text is for the operator."""
