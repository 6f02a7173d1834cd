"""Each contestant's training step. One process holds one: Unsloth and Liger patch transformers."""

import contextlib
import os

import numpy as np

from benchmarks.workload import checkpoint

TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


class Jgemma:
    """The step that `finetune` runs, under the plan that it would choose."""

    def __init__(self, work, quantize=None, memory_limit=None):
        import jax

        from jgemma import compile_cache, lora
        from jgemma.config import parse_config
        from jgemma.data import Batch
        from jgemma.modules.random import random_decoder
        from jgemma.train.settings import Settings
        from jgemma.train.tuner import Tuner

        compile_cache.enable()
        config, shape = parse_config(work.config), (work.rows, work.length)
        decoder = lora.add(random_decoder(config, work.dtype, quantize=quantize), work.rank)
        self.tuner = Tuner(
            decoder, Settings.checked(memory_limit=memory_limit or work.memory_limit)
        )
        self.note = str(self.tuner.fit(*shape)).partition("a step, ")[2]
        tokens = np.random.default_rng(0).integers(4, config.vocab_size, shape, np.int32)
        positions = np.tile(np.arange(work.length, dtype=np.int32), (work.rows, 1))
        self.batch = Batch(tokens, positions, np.ones_like(tokens), np.roll(tokens, -1))
        self.device = jax.local_devices()[0]

    def step(self):
        return self.tuner.step(self.batch, 1e-4).loss

    def peak(self):
        return (self.device.memory_stats() or {}).get("peak_bytes_in_use")


class _Torch:
    note = ""

    def _begin(self, work, model):
        import torch

        self.model, self.decoder = model.train(), model.base_model.model.model
        self.device = next(model.parameters()).device
        shape = work.rows, work.length
        self.tokens = torch.randint(4, model.config.vocab_size, shape, device=self.device)
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)
        self.autocast = torch.autocast(
            self.device.type, enabled=work.dtype == "bfloat16", dtype=torch.bfloat16
        )
        if self.device.type == "cuda":
            with (
                self._few_layers()
            ):  # Enough to compile, in little enough memory to share the card.
                self.step()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    @contextlib.contextmanager
    def _few_layers(self):
        layers = self.decoder.layers
        self.decoder.layers = layers[:3]
        yield
        self.decoder.layers = layers

    def loss(self):
        return self.model(input_ids=self.tokens, labels=self.tokens, use_cache=False).loss

    def step(self):
        with self.autocast:
            loss = self.loss()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def peak(self):
        import torch

        return torch.cuda.max_memory_allocated() if self.device.type == "cuda" else None


def unsloth_base(folder, length, **options):
    os.environ.update(HF_HUB_OFFLINE="1", UNSLOTH_DISABLE_STATISTICS="1")
    if "gemma-2" in str(folder):
        os.environ.setdefault("UNSLOTH_BLOCK_COMPILE", "0")  # It fails there, on torch 2.11.
    from unsloth import FastLanguageModel

    return FastLanguageModel.from_pretrained(str(folder), max_seq_length=length, **options)


def unsloth_model(folder, length, rank, checkpointing="unsloth", nf4=False):
    """The model and its tokenizer, as Unsloth's guide sets them up."""
    saving = {"use_gradient_checkpointing": checkpointing}
    model, tokenizer = unsloth_base(folder, length, load_in_4bit=nf4, **saving)
    from unsloth import FastLanguageModel

    options = {"r": rank, "lora_alpha": rank, "target_modules": TARGETS}
    return FastLanguageModel.get_peft_model(model, **options, **saving), tokenizer


class Unsloth(_Torch):
    def __init__(self, work, **options):
        self._begin(
            work, unsloth_model(checkpoint(work.model), work.length, work.rank, **options)[0]
        )


class Transformers(_Torch):
    """With `compiled`, torch.compile takes each layer, and the head with its loss."""

    def __init__(self, work, liger=False, compiled=False):
        import peft
        import torch
        import transformers

        loader, on_gpu = transformers.AutoModelForCausalLM, torch.cuda.is_available()
        if liger:
            from liger_kernel.transformers import AutoLigerKernelForCausalLM as loader
        # SDPA is the faster one, but it leaves out Gemma 2's cap.
        capped = on_gpu and work.config["model_type"] == "gemma2"
        model = loader.from_pretrained(
            checkpoint(work.model),
            dtype=getattr(torch, work.dtype),
            device_map="cuda" if on_gpu else "cpu",
            attn_implementation="flex_attention" if capped else "sdpa",
        )
        self.note = model.config._attn_implementation
        model = peft.get_peft_model(model, peft.LoraConfig(r=work.rank, target_modules=TARGETS))
        if compiled:
            for layer in model.base_model.model.model.layers:
                layer.compile(dynamic=False)
            score = torch.compile(self._score, dynamic=False)
            self.loss = lambda: score(self.decoder(self.tokens, use_cache=False).last_hidden_state)
        self._begin(work, model)

    def _score(self, hidden):
        import torch

        logits = self.model.get_output_embeddings()(hidden).flatten(0, 1).float()
        if cap := getattr(self.model.config, "final_logit_softcapping", None):
            logits = cap * torch.tanh(logits / cap)
        return torch.nn.functional.cross_entropy(logits, self.tokens.roll(-1).flatten())
