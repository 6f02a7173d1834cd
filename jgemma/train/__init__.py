"""Training: one step, one loop and one run folder, under every objective."""

from jgemma.modules import Recompute
from jgemma.train.sft import next_token_loss
from jgemma.train.step import Metrics, make_step

__all__ = ["Metrics", "Recompute", "make_step", "next_token_loss"]
