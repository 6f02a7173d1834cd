"""The error that users see."""

import contextlib
from collections.abc import Iterator


class JGemmaError(Exception):
    """Something the user can put right. The message names the cause and what to do."""


@contextlib.contextmanager
def extra(name: str) -> Iterator[None]:
    """Around optional imports, so that its absence names the install command."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise JGemmaError(
            f'This needs {error.name}. In the clone of jgemma, run pip install ".[{name}]".'
        ) from None
