"""The vision towers, which turn an image into embeddings for the decoder. They are frozen."""

from jgemma.vision.eye import Eye

__all__ = ["Eye"]
