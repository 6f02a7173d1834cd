"""Rows that are not for next-token training: preference pairs, labelled texts and prompts."""

from jgemma.data.tasks.labels import labelled, text_example
from jgemma.data.tasks.preference import is_preference, pairs
from jgemma.data.tasks.rollouts import Prompt, prompts
from jgemma.data.tasks.rows import check_for

__all__ = ["Prompt", "check_for", "is_preference", "labelled", "pairs", "prompts", "text_example"]
