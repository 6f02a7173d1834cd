"""The one engine behind `generate`, `stream` and chats: continuous batching over static shapes."""

from jgemma.decode.engine import Engine
from jgemma.decode.reply import Completion, Reply
from jgemma.decode.request import Request, Settings

__all__ = ["Completion", "Engine", "Reply", "Request", "Settings"]
