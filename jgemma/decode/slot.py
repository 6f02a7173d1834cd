"""The host's record of one slot of the cache."""

import dataclasses

import numpy as np

from jgemma.attention.cache import capacity_for
from jgemma.config import Config
from jgemma.decode.reply import Reply
from jgemma.decode.request import Request


@dataclasses.dataclass(eq=False)
class Slot:
    index: int
    reply: Reply = dataclasses.field(init=False)
    """The reply that the slot is making, or the last that it made."""
    cached: int = 0
    """How many positions the calls sent so far will have filled, if the reply does not stop."""
    furthest: int = 0
    """The most that `cached` has been since the slot was filled from its start."""
    held: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.int32))
    """The tokens that the last reply left in the cache."""

    @property
    def request(self) -> Request:
        return self.reply.request

    @property
    def unfilled(self) -> int:
        """How many tokens are left to prefill. The prompt's last is the first input of decoding."""
        return len(self.request.tokens) - 1 - self.cached

    @property
    def unmade(self) -> int:
        """How many of the reply's tokens no call has been sent for."""
        return self.unfilled + self.reply.most_tokens

    def take(self, reply: Reply, reused: int) -> None:
        self.reply, self.cached = reply, reused
        self.furthest = self.furthest if reused else 0
        reply.cached_tokens = reused

    def copy(self, source: "Slot") -> None:
        self.furthest = source.furthest
        self.take(self.reply, source.cached)

    def release(self, guesses: int) -> None:
        """`guesses` past the end may have been written to the cache and not kept."""
        tokens = np.concatenate([self.request.tokens, np.array(self.reply.tokens, np.int32)])
        self.held = tokens[: min(self.cached, len(tokens) - 1)]
        self.furthest = max(self.furthest, self.cached + guesses)

    def reusable(self, request: Request, config: Config, length: int) -> int:
        """How many of the prompt's first tokens this free slot holds as they would be computed."""
        if not len(self.held) or self.request.adapter != request.adapter:
            return 0
        prompt = request.tokens
        size = min(len(self.held), len(prompt) - 1)
        same = (self.held[:size] == prompt[:size]) & (prompt[:size] >= 0)
        shared = size if same.all() else int(same.argmin())
        for layer in config.layers if shared else ():
            lost = self.furthest - capacity_for(layer.window, length)
            if layer.window and lost > max(shared + 1 - layer.window, 0):
                return 0
            # Past this length, keys depend on how long their sequence was when they were made.
            if 0 < layer.rope.trained_length < max(self.furthest + 1, len(prompt)):
                return 0
        return shared
