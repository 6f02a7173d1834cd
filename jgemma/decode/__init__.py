"""The one engine behind `generate`, `stream` and chats: continuous batching over static shapes."""

from jgemma.decode.engine import Engine
from jgemma.decode.reply import Completion, Reply
from jgemma.decode.request import Request, Settings
from jgemma.decode.steps import Models

__all__ = ["Completion", "Engine", "Models", "Reply", "Request", "Settings"]
