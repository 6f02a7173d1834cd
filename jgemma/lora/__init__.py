"""LoRA, as a partition of a model's tree.

Each function takes a `Model` or any module inside one, and leaves it as it was.
"""

from jgemma.lora.adapters import add, attach, fold, projections
from jgemma.lora.bank import bank, select
from jgemma.lora.partition import Frozen, merge, split
from jgemma.lora.stacked import Stacked

__all__ = [
    "Frozen",
    "Stacked",
    "add",
    "attach",
    "bank",
    "fold",
    "merge",
    "projections",
    "select",
    "split",
]
