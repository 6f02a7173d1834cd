"""What Gemma 4's drafter has beside its blocks, which read another model's cache."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jgemma.config import Config
from jgemma.modules.linear import dense_layer
from jgemma.modules.weight import weight
from jgemma.ops.matmul import einsum


class Clusters(nnx.Module):
    """The vocabulary in equal clusters, of which only the likeliest few are scored."""

    def __init__(self, config: Config, dtype: DTypeLike):
        self.score = dense_layer("centroids", dtype, config.hidden_size, config.clusters)
        self.token_ordering = weight(jnp.int32, bare=True, tokens=config.vocab_size)
        self.count = config.active_clusters

    def __call__(self, hidden: Float[Array, "B D"], head: Float[Array, "V D"]) -> Array:
        scores = self.score(hidden)[:, 0]
        members = self.token_ordering.get_value().reshape(scores.shape[1], -1)
        tokens = members[jax.lax.top_k(scores, self.count)[1]].reshape(len(hidden), -1)
        logits = einsum("bd,bvd->bv", hidden, head[tokens], jnp.float32)
        rest = jnp.full((len(hidden), len(head)), -jnp.inf)
        return rest.at[jnp.arange(len(hidden))[:, None], tokens].set(logits)


class Drafter(nnx.Module):
    def __init__(self, config: Config, dtype: DTypeLike):
        ours, theirs = config.hidden_size, config.backbone_size
        self.into = dense_layer("pre_projection", dtype, 2 * theirs, ours)
        self.back = dense_layer("post_projection", dtype, ours, theirs)
        self.masked_embedding = Clusters(config, dtype) if config.clusters else None
