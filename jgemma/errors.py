"""The error that users see."""


class JGemmaError(Exception):
    """Something the user can put right. The message names the cause and what to do."""
