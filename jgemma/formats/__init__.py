"""Models on disk: finding, reading and writing them.

Every format is a `Checkpoint`, and `names` says which of its tensors make up each weight.
`streaming` moves them to the device; `current` and `merging` present a model as one for writing.
What finds a config or a tokenizer imports no JAX.
"""
