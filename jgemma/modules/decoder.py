"""The one decoder."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jgemma import sharding
from jgemma.attention import Spans, causal_spans, segment_spans
from jgemma.config import Config
from jgemma.modules import layout, table
from jgemma.modules.attention import LayerCache, Placement
from jgemma.modules.block import Block, Stream
from jgemma.modules.linear import Linear
from jgemma.modules.norm import Norm
from jgemma.modules.recompute import Recompute
from jgemma.modules.rope import rotation
from jgemma.modules.weight import spec_of, weight
from jgemma.ops.loss import softcapped
from jgemma.ops.matmul import einsum
from jgemma.ops.quantized import Quantized

Cache = TypeVar("Cache", bound=LayerCache)

# Layers are unrolled, which runs faster than a scan. Under jit, all that are alike trace once.
_run_block = jax.jit(Block.__call__)
# Under FSDP, a block keeps all that it computes except its gathered weights.
_run_regathering = jax.jit(
    jax.checkpoint(Block.__call__, policy=lambda op, *_, **__: op.name != "all_gather")
)


@functools.partial(jax.jit, static_argnames="recompute")
def _rerun_block(block: Block, x: Array, placement: Placement, recompute: Recompute) -> Array:
    def run(x: Array, block: Block, placement: Placement) -> Array:
        return block(Stream(x), placement, mlp_tile=recompute.mlp_tile)[0].x

    return recompute.rerun(run)(x, block, placement)


class Decoder(nnx.Module):
    """Built with shapes alone: a loader gives every weight its value."""

    def __init__(self, config: Config, dtype: DTypeLike):
        rows = functools.partial(weight, dtype, vocab=config.vocab_size, embed=config.hidden_size)
        self.config = config
        self.dtype = jnp.dtype(dtype)
        self.embed_tokens = rows()
        self.layers = nnx.List([Block(config, layer, dtype) for layer in config.layers])
        self.norm = Norm(config, dtype)
        self.lm_head = None if config.tied_head else rows()
        self.has_unfrozen = False
        """Whether `jgemma.lora.unfreeze` has marked any base weight."""
        self.mesh: Any = None
        """Set by `layout.laid_out`. None is one device."""

    @property
    def tables(self) -> list[nnx.Variable]:
        """The embedding, and then the head if it is another array. They may be in host memory."""
        return [table for table in (self.embed_tokens, self.lm_head) if table is not None]

    @property
    def head(self) -> Float[Array, "V D"]:
        return self.tables[-1].get_value()

    @property
    def quantization(self) -> str | None:
        linears = (x for _, x in nnx.iter_modules(self) if isinstance(x, Linear))
        weights = (linear.weight.get_value() for linear in linears)
        return next((x.kind for x in weights if isinstance(x, Quantized)), None)

    def embed(self, tokens: Int[Array, "*N"]) -> Float[Array, "*N D"]:
        x = table.look_up(self.embed_tokens, tokens, self.dtype)
        if not self.config.scale_embeddings:
            return x
        # The scale is rounded to the weights' type, as it was in training.
        return x * self.dtype.type(self.config.hidden_size**0.5)

    def logits(self, hidden: Float[Array, "*N D"]) -> Float[Array, "*N V"]:
        raw = einsum("...d,vd->...v", hidden, self.head.astype(self.dtype), jnp.float32)
        return softcapped(raw, self.config.logit_softcap)

    def log_probs(
        self, hidden: Float[Array, "B T D"], labels: Int[Array, "B T"], chunk: int | None = None
    ) -> Float[Array, "B T"]:
        """Of each label, with zero where it is negative. `chunk` rows of logits exist at a time."""
        head, in_fp8 = self.tables[-1], self.quantization == "fp8"
        options = {"softcap": self.config.logit_softcap, "chunk": chunk, "allow_fp8": in_fp8}
        score = functools.partial(table.log_probs, **options)
        if self.mesh is None:
            return score(head, hidden, labels)
        specs = spec_of(head), sharding.TOKENS, sharding.TOKENS
        inputs = sharding.padded(hidden, self.mesh), sharding.padded(labels, self.mesh, -1)
        scores = sharding.per_device(score, self.mesh, specs, sharding.TOKENS)(head, *inputs)
        return scores[: len(labels), : labels.shape[1]]

    def __call__(
        self,
        tokens: Int[Array, "B T"],
        positions: Int[Array, "B T"] | None = None,
        segments: Int[Array, "B T"] | None = None,
        recompute: Recompute | None = None,
    ) -> Float[Array, "B T D"]:
        """The last hidden states of whole rows.

        A run of equal `segments` is one document, and 0 is padding. Positions count from the
        start of each document unless they are given.
        """
        segments = jnp.ones(tokens.shape, jnp.int32) if segments is None else segments
        run = functools.partial(Decoder._whole_rows, recompute=recompute)
        if self.mesh is None:
            return run(self, tokens, positions, segments)
        specs = layout.local_specs(self), *[P(sharding.ROWS)] * 3
        rows = jax.tree.map(lambda x: sharding.padded(x, self.mesh), (tokens, positions, segments))
        hidden = sharding.per_device(run, self.mesh, specs, sharding.TOKENS)(self, *rows)
        return hidden[: len(tokens), : tokens.shape[1]]

    def _whole_rows(
        self, tokens: Array, positions: Array | None, segments: Array, recompute: Recompute | None
    ) -> Array:
        index = jnp.arange(tokens.shape[1])
        if positions is None:
            positions = index - segment_spans(segments).start
        last = index[-1] - segment_spans(segments[:, ::-1]).start[:, ::-1]
        lengths = jnp.take_along_axis(positions, last, axis=1, mode="clip") + 1
        placements = self._place(positions, lengths, functools.partial(segment_spans, segments))
        if sharding.size("sequence") > 1:
            tokens, placements = jax.tree.map(sharding.own_tokens, (tokens, placements))
        stream = Stream(self.embed(tokens))
        for depth, (block, placement) in enumerate(zip(self.layers, placements, strict=True)):
            if recompute and depth < recompute.layers:
                stream = Stream(_rerun_block(block, stream.x, placement, recompute))
            else:
                stream, _ = self._run(depth, stream, placement)
        return self.norm(stream.x) if stream.normed is None else stream.normed

    def extend(
        self,
        x: Float[Array, "B T D"],
        positions: Int[Array, "B T"],
        lengths: Int[Array, "B #T"],
        caches: Sequence[Cache],
    ) -> tuple[Float[Array, "B T D"], tuple[Cache, ...]]:
        """Run embedded tokens that follow what `caches` hold, one cache for each layer.

        Position -1 is padding. `lengths` counts each sequence's tokens that are known so far.
        """
        if self.mesh is None:
            return self._extend(x, positions, lengths, caches)
        held = tuple(
            jax.tree.map(lambda x, spec=spec: spec if x.ndim == 4 else P(), cache)
            for cache, spec in zip(caches, self.cache_specs, strict=True)
        )
        specs = layout.local_specs(self), P(), P(), P(), held
        run = sharding.per_device(Decoder._extend, self.mesh, specs, (P(), held))
        return run(self, x, positions, lengths, tuple(caches))

    @property
    def cache_specs(self) -> list[P]:
        """For each layer's `[slots, kv_heads, ...]`."""
        splits = (block.self_attn.qkv.weight.split[0] == "tensor" for block in self.layers)
        return [P(None, "tensor" if split else None) for split in splits]

    def _extend(self, x: Array, positions: Array, lengths: Array, caches: Sequence[Any]) -> Any:
        spans = functools.partial(causal_spans, positions)
        placements = self._place(positions, lengths.reshape(len(x), -1), spans)
        extended: list[Any] = []
        stream = Stream(x)
        for depth, (placement, cache) in enumerate(zip(placements, caches, strict=True)):
            stream, cache = self._run(depth, stream, placement, cache)
            extended.append(cache)
        return stream.normed, tuple(extended)

    def _run(self, depth: int, stream: Stream, placement: Placement, cache: Any = None) -> Any:
        block, last = self.layers[depth], depth == len(self.layers) - 1
        if stream.normed is None:  # Done out here, so that every block is traced alike.
            stream = Stream(stream.x, block.attention_norm(stream.x))
        following = self.norm if last else self.layers[depth + 1].attention_norm
        run = _run_regathering if sharding.size("fsdp") > 1 and cache is None else _run_block
        return run(block, stream, placement, following, cache)

    def _place(
        self, positions: Array, lengths: Array, spans: Callable[..., Spans]
    ) -> list[Placement]:
        """One for each layer, computed once for each kind of layer."""
        rotation_for = functools.cache(lambda rope: rotation(rope, positions, lengths))
        spans_for = functools.cache(lambda window: spans(window=window))
        return [
            Placement(rotation_for(layer.rope), spans_for(layer.window))
            for layer in self.config.layers
        ]
