"""Refusals, in the form that OpenAI's clients read."""

from typing import Any

from fastapi.responses import JSONResponse


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: Any = None):
        super().__init__(message)
        self.status = status
        kinds = {429: "rate_limit_error", 500: "server_error"}
        kind = kinds.get(status, "invalid_request_error")
        # A message may quote text that is not valid Unicode.
        message = message.encode(errors="backslashreplace").decode()
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> JSONResponse:
        return JSONResponse(
            self.body, self.status, {"Retry-After": "1"} if self.status == 429 else {}
        )
