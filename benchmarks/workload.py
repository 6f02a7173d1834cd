"""Published model shapes, for benchmarks on random weights."""

import dataclasses
import json
import subprocess
import sys
import tempfile
import types
from pathlib import Path

_GEMMA2 = {"model_type": "gemma2"}
_GEMMA3 = {"model_type": "gemma3_text", "sliding_window": 1024}
_GEMMA4 = {"model_type": "gemma4_text", "final_logit_softcapping": 30.0}
_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 2,
    "hidden_size_per_layer_input": 0,
    "sliding_window": 1024,
}
_LLAMA3 = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}
_LINEAR_ROPE = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}


def _sizes(layers, hidden, mlp, heads, kv_heads, head):
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head,
    }


def _llama_rope(factor):
    shape = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "factor": factor}
    return {
        "rope_scaling": {"rope_type": "llama3", "original_max_position_embeddings": 8192} | shape
    }


_SMALL_GEMMA3 = {"sliding_window": 512, "vocab_size": 262144, "max_position_embeddings": 32768}
MODELS = {
    "gemma-2-2b": _GEMMA2 | _sizes(26, 2304, 9216, 8, 4, 256),
    "gemma-2-9b": _GEMMA2 | _sizes(42, 3584, 14336, 16, 8, 256),
    "gemma-3-1b": _GEMMA3 | _sizes(26, 1152, 6912, 4, 1, 256) | _SMALL_GEMMA3,
    "gemma-3-4b": _GEMMA3 | _sizes(34, 2560, 10240, 8, 4, 256) | _LINEAR_ROPE,
    "gemma-3-27b": _GEMMA3
    | _sizes(62, 5376, 21504, 32, 16, 128)
    | _LINEAR_ROPE
    | {"query_pre_attn_scalar": 168},
    "gemma-3n-e2b": {"model_type": "gemma3n_text", "num_kv_shared_layers": 10}
    | {"vocab_size": 262144}  # Without 256 ids for media, on which transformers would stop.
    | _sizes(30, 2048, 8192, 8, 2, 256),
    "gemma-4-e4b": _GEMMA4 | _sizes(42, 2560, 10240, 8, 2, 256) | {"num_kv_shared_layers": 18},
    "gemma-4-26b": _GEMMA4 | _sizes(30, 2816, 2112, 16, 8, 256) | _EXPERTS,
    "llama-3.2-1b": _LLAMA3
    | _sizes(16, 2048, 8192, 32, 8, 64)
    | _llama_rope(32.0)
    | {"tie_word_embeddings": True},
    "llama-3.1-8b": _LLAMA3 | _sizes(32, 4096, 14336, 32, 8, 128) | _llama_rope(8.0),
}
MODELS["gemma-3-4b-vision"] = {
    "model_type": "gemma3",
    "text_config": MODELS["gemma-3-4b"],
    "vision_config": {
        "num_hidden_layers": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_attention_heads": 16,
        "image_size": 896,
        "patch_size": 14,
        "vision_use_head": False,
    },
}
IMAGE_TOKENS = 256


def config_json(model):
    """`model` is one of MODELS, or a checkpoint's folder."""
    return MODELS.get(model) or json.loads(Path(model, "config.json").read_text())


@dataclasses.dataclass(frozen=True)
class Work:
    """One training step: LoRA on all seven projections, AdamW, and every token scored."""

    model: str = "gemma-2-2b"
    rows: int = 4
    length: int = 2048
    rank: int = 16
    """0 trains every weight."""
    images: int = 0
    """In each row, for gemma-3-4b-vision. The tower is frozen."""
    dtype: str = "bfloat16"
    memory_limit: str = "80GiB"
    """For jgemma."""

    @property
    def config(self):
        return config_json(self.model)

    @property
    def image_places(self):
        """For each token of a row, its image, or -1."""
        places = [-1] * self.length
        for image in range(self.images):
            start = 8 + image * (IMAGE_TOKENS + 8)
            places[start : start + IMAGE_TOKENS] = [image] * IMAGE_TOKENS
        return places

    @property
    def flops(self):
        """For each token: two passes over each matrix, or three, and 3.5 over its keys."""
        from jgemma.config import parse_config

        config = parse_config(self.config)
        passes = 4 if self.rank else 6
        total = passes * config.hidden_size * config.vocab_size
        for layer in config.layers:
            heads = 2 * (layer.heads + layer.kv_heads) * layer.head_size
            window = min(layer.window or self.length, self.length)
            keys = window - window**2 / (2 * self.length)
            width = layer.mlp_size + config.active_experts * config.expert_size
            total += passes * config.hidden_size * (heads + 3 * width)
            total += 14 * keys * layer.heads * layer.head_size
        if self.images:  # One pass, in which each patch meets all the others.
            tower = types.SimpleNamespace(**self.config["vision_config"])
            patches = (tower.image_size // tower.patch_size) ** 2
            width = 2 * tower.hidden_size + tower.intermediate_size + patches
            each = 4 * tower.num_hidden_layers * tower.hidden_size * width * patches
            total += each * self.images / self.length
        return total


def checkpoint(model, tokenizer=None):
    """The folder of a checkpoint with random weights, which is written on first use.

    It has a made-up tokenizer, or else the one in the folder `tokenizer`, with its chat template
    and with a row of the embedding for each of its tokens.
    """
    if model not in MODELS:
        return Path(model)
    folder = Path(tempfile.gettempdir(), "jgemma-benchmarks", model + "-text" * bool(tokenizer))
    if not (folder / "tokenizer.json").exists():  # It is written last.
        subprocess.run([sys.executable, __file__, model, folder, tokenizer or ""], check=True)
    return folder


def _write(model, folder, source):
    import tokenizers
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**MODELS[model])
    sizes = config.get_text_config()
    if source:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        sizes.vocab_size = max(sizes.vocab_size, len(tokenizer) + -len(tokenizer) % 64)
    else:
        special = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos", "unk")}
        words = [*special.values(), *(f"w{n}" for n in range(len(special), sizes.vocab_size))]
        table = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>")
        backend = tokenizers.Tokenizer(table)
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        made = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    made.save_pretrained(folder, max_shard_size="5GB")
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    _write(*sys.argv[1:])
