"""The vision towers, which turn an image into embeddings for the decoder."""
