"""Time `attend` beside PyTorch's flex attention and cuDNN, on an NVIDIA GPU, in bfloat16.

    python benchmarks/attention.py

Each figure is the median of 5 batches of 20 calls queued back to back, in milliseconds: forward,
then forward and backward. cuDNN is called through JAX and has no cap. Flex attention is compiled
with its default settings and replayed as a CUDA graph, so that Python's overhead is left out.
"""

import functools
import os
import statistics
import sys
import time
from typing import NamedTuple

import numpy as np

# The contestants share the card.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


class Case(NamedTuple):
    name: str
    rows: int
    length: int
    heads: int
    kv_heads: int
    size: int
    window: int | None = None
    cap: float | None = None

    def arrays(self):
        """q, k, v and the output's cotangent."""
        rng = np.random.default_rng(0)
        heads = self.heads, self.kv_heads, self.kv_heads, self.heads
        return [rng.standard_normal((self.rows, self.length, n, self.size), "f") for n in heads]


CASES = [
    Case("Gemma 2 2B", 1, 8192, 8, 4, 256, window=4096, cap=50),
    Case("Gemma 2 2B", 4, 2048, 8, 4, 256, cap=50),
    Case("Gemma 2 2B", 1, 16384, 8, 4, 256, cap=50),
    Case("Gemma 2 2B", 1, 8192, 8, 4, 256, window=4096),
    Case("Gemma 3 4B", 4, 2048, 8, 4, 256),
    Case("Gemma 3 1B", 4, 2048, 4, 1, 256, window=512),
    Case("Llama 3.2 1B", 4, 2048, 32, 8, 64),
    Case("Llama 3.1 8B", 4, 2048, 32, 8, 128),
]


def in_jax(attention, case):
    import jax

    def both(q, k, v, d_out, *rest):
        out, vjp = jax.vjp(lambda *qkv: attention(*qkv, *rest), q, k, v)
        return out, vjp(d_out)

    q, k, v, d_out = (jax.device_put(x.astype(jax.numpy.bfloat16)) for x in case.arrays())
    positions = jax.device_put(np.tile(np.arange(case.length), (case.rows, 1)))
    calls = [
        functools.partial(jax.jit(attention), q, k, v, positions),
        functools.partial(jax.jit(both), q, k, v, d_out, positions),
    ]
    return calls, jax.block_until_ready


def jgemma(case):
    from jgemma.attention import attend, causal_spans

    def attention(q, k, v, positions):
        return attend(q, k, v, causal_spans(positions, window=case.window), softcap=case.cap)

    return in_jax(attention, case)


def cudnn(case):
    import jax

    def attention(q, k, v, _):
        window = case.window and (case.window - 1, 0)
        return jax.nn.dot_product_attention(
            q, k, v, is_causal=True, local_window_size=window, implementation="cudnn"
        )

    return in_jax(attention, case)


def flex(case):
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def seen(batch, head, query, key):
        return (key <= query) & (query - key < (case.window or case.length))

    def capped(score, batch, head, query, key):
        return case.cap * torch.tanh(score / case.cap)

    torch.compiler.reset()
    *qkv, d_out = (torch.from_numpy(x).cuda().bfloat16().transpose(1, 2) for x in case.arrays())
    attention = functools.partial(
        torch.compile(flex_attention, dynamic=False),
        *(x.requires_grad_() for x in qkv),
        score_mod=capped if case.cap else None,
        block_mask=create_block_mask(seen, None, None, case.length, case.length),
        enable_gqa=True,
    )

    def replay(call):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            call()
        with torch.cuda.graph(graph, stream=stream):
            call()
        return lambda inputs=call: graph.replay()  # The graph does not keep its inputs alive.

    calls = [attention, lambda: torch.autograd.grad(attention(), qkv, d_out)]
    return [replay(call) for call in calls], lambda _: torch.cuda.synchronize()


def milliseconds(call, wait):
    times = []
    for _ in range(5):
        wait(call())
        begin = time.perf_counter()
        for _ in range(19):
            call()
        wait(call())
        times.append((time.perf_counter() - begin) / 20 * 1e3)
    return statistics.median(times)


def cell(contestant, case):
    if contestant is cudnn and case.cap:
        return "-"
    try:
        calls, wait = contestant(case)
        return " / ".join(f"{milliseconds(call, wait):.3f}" for call in calls)
    except Exception as error:  # A peer may refuse a shape.
        print(f"{contestant.__name__} cannot run {case}: {error}", file=sys.stderr)
        return "fails"


if __name__ == "__main__":
    print("| Heads of | Rows x length | Window | Cap | jgemma | flex | cuDNN |")
    print("| --- " * 7 + "|")
    for case in CASES:
        label = case.name, f"{case.rows} x {case.length}", case.window or "-", case.cap or "-"
        cells = (cell(contestant, case) for contestant in (jgemma, flex, cudnn))
        print("|", " | ".join(map(str, (*label, *cells))), "|", flush=True)
