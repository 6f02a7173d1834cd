"""Time generation by jgemma and by its peers, and print a table.

    python -m benchmarks.decode [--rows 64] [--count 1000 --mixed 1] [CONTESTANT ...]

Prompts are random ids, and no reply stops early. Tokens/s counts new tokens over the whole call,
prefill included; it is the best of 2 calls, after one that compiles. "First token" is a call for
one token. GB/s is the weights and the filled cache, once for each step.
"""

import dataclasses
import functools
import os
import time

import numpy as np

from benchmarks import contest
from benchmarks.trainers import unsloth_base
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

    def prompts(self):
        random = np.random.default_rng()  # New for each call, so that no cache holds them.
        count, shortest = self.count or self.rows, self.length // 16 if self.mixed else self.length
        lengths = np.random.default_rng(0).integers(shortest, self.length + 1, count)
        return [random.integers(4, 30000, length).tolist() for length in lengths]


class Jgemma:
    def __init__(self, work, quantize=None, **settings):
        import jax

        import jgemma
        from jgemma import compile_cache
        from jgemma.config import parse_config
        from jgemma.modules.random import random_decoder

        compile_cache.enable()
        decoder = random_decoder(
            parse_config(config_json(work.model)), work.dtype, quantize=quantize
        )
        self.weights = sum(x.nbytes for x in jax.tree.leaves(decoder))
        self.weights -= 0 if decoder.lm_head is None else decoder.head.nbytes
        self.run = functools.partial(
            jgemma.generate, jgemma.Model(decoder), slots=work.rows, **settings
        )
        self(work.prompts()[: work.rows], work.new)

    def __call__(self, prompts, new):
        self.run(prompts, max_new_tokens=new)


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


class Transformers(_Torch):
    """On a GPU, a static cache makes it compile the step and replay it as a CUDA graph."""

    def __init__(self, work):
        import torch
        import transformers

        on_gpu = torch.cuda.is_available()
        capped = config_json(work.model)["model_type"] == "gemma2"  # SDPA leaves the cap out.
        model = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint(work.model),
            dtype=work.dtype,
            device_map="cuda" if on_gpu else "cpu",
            attn_implementation="eager" if capped else "sdpa",
        )
        self._begin(work, model, cache_implementation="static" if on_gpu else None)


class Unsloth(_Torch):
    def __init__(self, work, nf4=False):
        os.environ["UNSLOTH_DECODE_CUDA_GRAPHS"] = "1"
        model, _ = unsloth_base(checkpoint(work.model), work.length + work.new, load_in_4bit=nf4)
        from unsloth import FastLanguageModel

        FastLanguageModel.for_inference(model)
        self._begin(work, model)


CONTESTANTS = {
    "jgemma": Jgemma,
    "jgemma-sampling": functools.partial(Jgemma, temperature=1, top_k=64, top_p=0.95),
    **{f"jgemma-{x}": functools.partial(Jgemma, quantize=x) for x in ("nf4", "int8", "fp8")},
    "transformers": Transformers,
    "unsloth": Unsloth,
    "unsloth-nf4": functools.partial(Unsloth, nf4=True),
}


def measure(generate, work):
    def seconds(count, new):
        prompts, start = work.prompts()[:count], time.perf_counter()
        generate(prompts, new)
        return time.perf_counter() - start

    count = work.count or work.rows
    whole = min(seconds(count, work.new) for _ in range(1 if work.count else 2))
    first = min(seconds(work.rows, 1) for _ in range(3))
    return {"speed": count * work.new / whole, "first": first, "weights": generate.weights}


def columns(name, result, work):
    from jgemma.config import parse_config

    speed, first, weights = result.values()
    filled = np.mean([len(prompt) for prompt in work.prompts()]) + work.new / 2
    cache = sum(
        2 * layer.kv_heads * layer.head_size * min(filled, layer.window or filled)
        for layer in parse_config(config_json(work.model)).layers
    )
    each_token = weights / work.rows + cache * (4 if work.dtype == "float32" else 2)
    return {
        "GB/s": f"{speed * each_token / 1e9:,.0f}",
        "First token, ms": f"{first * 1e3:,.1f}",
        "Prefill tokens/s": f"{work.rows * work.length / first:,.0f}",
    }


if __name__ == "__main__":
    contest.main(__doc__, CONTESTANTS, Work, measure, columns)
