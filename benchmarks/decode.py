"""Time generation by jgemma and by its peers, and print a table.

    python -m benchmarks.decode [--rows 64] [--count 1000 --mixed 1] [CONTESTANT ...]

Prompts are random ids, and no reply stops early. Tokens/s counts new tokens over the whole call,
prefill included; it is the best of 2 calls, after one that compiles. "First token" is a call for
one token. GB/s is the weights that a step reads, and the filled cache.
"""

import dataclasses
import functools
import json
import os
import socket
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks import contest
from benchmarks.trainers import transformers_model, unsloth_base, without_cudnn_attention
from benchmarks.workload import checkpoint, config_json


@dataclasses.dataclass(frozen=True)
class Work:
    model: str = "gemma-2-2b"
    rows: int = 1
    """Replies at once."""
    count: int = 0
    """Prompts in all, if more than `rows`."""
    length: int = 512
    new: int = 256
    mixed: int = 0
    """If 1, prompts are from 1/16 of `length` to all of it."""
    dtype: str = "bfloat16"
    tokenizer: str = ""
    """A folder. Streaming and the server need one."""

    def prompts(self):
        random = np.random.default_rng()  # New for each call, so that no cache holds them.
        count, shortest = self.count or self.rows, self.length // 16 if self.mixed else self.length
        lengths = np.random.default_rng(0).integers(shortest, self.length + 1, count)
        return [random.integers(4, 30000, length).tolist() for length in lengths]


class Jgemma:
    def __init__(self, work, quantize=None, rank=0, **settings):
        import jax

        import jgemma
        from jgemma import compile_cache, lora
        from jgemma.config import parse_config
        from jgemma.modules.random import random_decoder
        from jgemma.text import Tokenizer

        compile_cache.enable()
        decoder = random_decoder(
            parse_config(config_json(work.model)), work.dtype, quantize=quantize
        )
        self.weights = sum(x.nbytes for x in jax.tree.leaves(decoder))
        self.weights -= 0 if decoder.lm_head is None else decoder.head.nbytes
        tokenizer = Tokenizer.from_folder(work.tokenizer) if work.tokenizer else None
        self.model = jgemma.Model(lora.add(decoder, rank) if rank else decoder, tokenizer)
        self.work, self.settings = work, settings
        self.start()
        for _ in range(2):
            self(work.prompts()[: 4 * work.rows], 2)

    def start(self):
        pass

    def __call__(self, prompts, new):
        import jgemma

        settings = {"max_new_tokens": new, "slots": self.work.rows, **self.settings}
        return sum(len(x.tokens) for x in jgemma.generate(self.model, prompts, **settings))


class Stream(Jgemma):
    def __call__(self, prompts, new):
        import jgemma

        pieces = jgemma.stream(self.model, prompts[0], max_new_tokens=new)
        list(pieces)
        return len(pieces.completion.tokens)


class Server(Jgemma):
    """With a server's own context and 32 slots or more. Each prompt has a client that streams."""

    def start(self):
        import uvicorn

        from jgemma.serve.access import Access
        from jgemma.serve.app import make_app
        from jgemma.serve.service import Service

        service = Service({"model": self.model}, slots=max(self.work.rows, 32))
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/completions"
        server = uvicorn.Server(uvicorn.Config(make_app(service, Access()), log_level="warning"))
        threading.Thread(target=server.run, args=([listener],), daemon=True).start()

    def __call__(self, prompts, new):
        def ask(prompt):
            body = {"model": "model", "prompt": prompt, "max_tokens": new, "stream": True}
            body["stream_options"] = {"include_usage": True}
            with urllib.request.urlopen(self.url, json.dumps(body).encode()) as events:
                last = events.read().split(b"data: ")[-2]
            return json.loads(last)["usage"]["completion_tokens"]

        with ThreadPoolExecutor(self.work.rows) as clients:
            return sum(clients.map(ask, prompts))


class _Torch:
    def _begin(self, work, model, **options):
        self.model, self.work, self.options = model, work, options
        self.weights = sum(x.numel() * x.element_size() for x in model.parameters())
        self(work.prompts()[: work.rows], work.new)

    def __call__(self, prompts, new):
        import torch

        rows, length = self.work.rows, self.work.length
        for start in range(0, len(prompts), rows):
            batch = (prompts + prompts)[start : start + rows]  # One shape, so one compilation.
            padded = [[0] * (length - len(prompt)) + prompt for prompt in batch]
            ids = torch.tensor(padded, device=self.model.device)
            limits = {"max_new_tokens": new, "min_new_tokens": new, "do_sample": False}
            self.model.generate(
                input_ids=ids, attention_mask=(ids > 0).long(), **limits, **self.options
            ).cpu()
        return len(prompts) * new


class Transformers(_Torch):
    """On a GPU, a static cache makes it compile the step and replay it as a CUDA graph."""

    def __init__(self, work):
        import torch
        import transformers

        on_gpu = torch.cuda.is_available()
        capped = config_json(work.model)["model_type"] == "gemma2"  # SDPA leaves the cap out.
        attention = "eager" if capped else "sdpa"
        model = transformers_model(
            work, transformers.AutoModelForCausalLM, attn_implementation=attention
        )
        self._begin(work, model, cache_implementation="static" if on_gpu else None)


class Unsloth(_Torch):
    def __init__(self, work, nf4=False):
        os.environ["UNSLOTH_DECODE_CUDA_GRAPHS"] = "1"
        model, _ = unsloth_base(checkpoint(work.model), work.length + work.new, load_in_4bit=nf4)
        from unsloth import FastLanguageModel

        FastLanguageModel.for_inference(model)
        without_cudnn_attention()
        self._begin(work, model)


CONTESTANTS = {
    "jgemma": Jgemma,
    "jgemma-sampling": functools.partial(Jgemma, temperature=1, top_k=64, top_p=0.95),
    **{f"jgemma-{x}": functools.partial(Jgemma, quantize=x) for x in ("nf4", "int8", "fp8")},
    "jgemma-lora": functools.partial(Jgemma, rank=16),
    "jgemma-stream": Stream,
    "jgemma-server": Server,
    "transformers": Transformers,
    "unsloth": Unsloth,
    "unsloth-nf4": functools.partial(Unsloth, nf4=True),
}


def measure(generate, work):
    def speed(count, new):
        prompts, start = work.prompts()[:count], time.perf_counter()
        return generate(prompts, new) / (time.perf_counter() - start)

    whole = max(speed(work.count or work.rows, work.new) for _ in range(1 if work.count else 2))
    first = work.rows / max(speed(work.rows, 1) for _ in range(3))
    return {"speed": whole, "first": first, "weights": generate.weights}


def columns(name, result, work):
    import jax

    from jgemma.config import parse_config
    from jgemma.modules import Decoder

    (speed, first, weights), config = result.values(), parse_config(config_json(work.model))
    # A step reads no whole per-layer table, and only the experts that its rows choose.
    idle = config.experts * (1 - config.active_experts / max(config.experts, 1)) ** work.rows
    unread = config.per_layer_vocab_size * config.per_layer_size
    unread += 3 * idle * config.expert_size * config.hidden_size
    held = sum(x.size for x in jax.tree.leaves(Decoder(config, work.dtype)))
    weights *= 1 - unread * len(config.layers) / held
    filled = np.mean([len(prompt) for prompt in work.prompts()]) + work.new / 2
    cache = sum(
        2 * layer.kv_heads * layer.head_size * min(filled, layer.window or filled)
        for layer in config.layers
    )
    each_token = weights / work.rows + cache * (4 if work.dtype == "float32" else 2)
    return {
        "GB/s": f"{speed * each_token / 1e9:,.0f}",
        "First token, ms": f"{first * 1e3:,.1f}",
        "Prefill tokens/s": f"{work.rows * work.length / first:,.0f}",
    }


if __name__ == "__main__":
    contest.main(__doc__, CONTESTANTS, Work, measure, columns)
