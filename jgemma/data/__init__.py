"""Rows from files, to scored tokens, to packed batches. Only packing imports grain."""

from jgemma.data.columns import renamed
from jgemma.data.examples import Example, Examples, check, length_limit
from jgemma.data.packing import Batch, batches, pack
from jgemma.data.preparing import prepare
from jgemma.data.previewing import Preview, preview
from jgemma.data.readers import Data
from jgemma.data.summary import Summary

__all__ = [
    "Batch",
    "Data",
    "Example",
    "Examples",
    "Preview",
    "Summary",
    "batches",
    "check",
    "length_limit",
    "pack",
    "prepare",
    "preview",
    "renamed",
]
