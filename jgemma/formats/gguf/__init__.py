"""GGUF, the format of llama.cpp and Ollama. It needs the extra `gguf`."""

from jgemma.errors import extra

with extra("gguf"):
    import gguf  # noqa: F401
