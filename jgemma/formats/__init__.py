"""Models on disk: finding, reading and writing them.

`location`, `description` and `source` import no JAX, so a config or a tokenizer loads quickly.
"""
