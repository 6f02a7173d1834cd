"""Flash attention over spans, for bfloat16 heads of up to 256."""

from jgemma.triton.attention.gradients import backward
from jgemma.triton.attention.outputs import forward
from jgemma.triton.attention.tiles import padded_sizes

__all__ = ["backward", "forward", "padded_sizes"]
