"""Time a whole step of DPO or GRPO, through `finetune` and through TRL's trainers.

    python -m benchmarks.methods --method grpo --tokenizer FOLDER --text FILE [CONTESTANT ...]

Rows are cut from the text. A DPO step is 8 pairs with about 500 tokens a side. A GRPO step is 8
prompts of about 128 tokens, with 8 replies each. Adapters have rank 16. A short run compiles, and
the figure is the median step of the next.
"""

import contextlib
import dataclasses
import functools
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import contest
from benchmarks.trainers import TARGETS, unsloth_model, without_cudnn_attention
from benchmarks.workload import checkpoint, config_json

ROWS, SAMPLES, PROMPT, SIDE = 8, 8, 128, 512


@dataclasses.dataclass(frozen=True)
class Work:
    model: str = "gemma-2-2b"
    method: str = "dpo"
    tokenizer: str = ""
    """A folder, with a chat template."""
    text: str = ""
    new: int = 512
    """Tokens in each of GRPO's replies."""
    dtype: str = "bfloat16"
    memory_limit: str = "80GiB"
    """For jgemma."""

    @property
    def steps(self):
        return 6 if self.method == "dpo" else 1

    @property
    def tokens(self):
        return ROWS * (2 * SIDE if self.method == "dpo" else SAMPLES * self.new)

    def rows(self):
        import tokenizers

        codec = tokenizers.Tokenizer.from_file(
            str(checkpoint(self.model, self.tokenizer) / "tokenizer.json")
        )
        ids = iter(codec.encode(Path(self.text).read_text()[:500_000]).ids)

        def turn(role, count):
            return [{"role": role, "content": codec.decode([next(ids) for _ in range(count)])}]

        sides = ("chosen", "rejected") if self.method == "dpo" else ()
        return [
            {"prompt": turn("user", PROMPT - 16)}
            | {x: turn("assistant", SIDE - PROMPT - 8) for x in sides}
            for _ in range(ROWS * 8)
        ]


def reward(completions, **_):
    return [float(len(reply[0]["content"]) % 7) for reply in completions]


class Jgemma:
    def __init__(self, work):
        import jgemma

        self.work, self.model = (
            work,
            jgemma.load(checkpoint(work.model, work.tokenizer), dtype=work.dtype),
        )
        self.seconds(work.steps)

    def seconds(self, steps):
        import jgemma

        work, seconds = self.work, []
        settings = {"method": work.method, "batch_size": ROWS, "memory_limit": work.memory_limit}
        if work.method == "grpo":
            settings |= {"rewards": reward, "samples": SAMPLES, "max_new_tokens": work.new}
        else:
            settings |= {"packing": False, "max_length": ROWS * SIDE}  # A step may be one row.
        with tempfile.TemporaryDirectory() as out:
            note = {"callbacks": lambda metrics: seconds.append(metrics["seconds"])}
            jgemma.finetune(self.model, work.rows(), out=out, steps=steps, **note, **settings)
        return seconds

    def peak(self):
        import jax

        return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)


@contextlib.contextmanager
def few_layers(model):
    """Enough to compile, in little enough memory to share the card."""
    decoder = model.get_decoder()
    layers, decoder.layers = decoder.layers, decoder.layers[:6]
    yield
    decoder.layers = layers


class Trl:
    def __init__(self, work, **options):
        self.work, self.options = work, options
        self.model, self.tokenizer = self.load(checkpoint(work.model, work.tokenizer))
        if work.method == "grpo":
            without_cudnn_attention()
        with few_layers(self.model) if work.method == "dpo" else contextlib.nullcontext():
            self.seconds(1)

    def load(self, folder):
        import peft
        import torch
        import transformers

        on_gpu, attention = torch.cuda.is_available(), "sdpa"
        if config_json(self.work.model)["model_type"] == "gemma2":  # SDPA leaves the cap out.
            attention = "flex_attention" if on_gpu and self.work.method == "dpo" else "eager"
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=self.work.dtype,
            device_map="cuda" if on_gpu else "cpu",
            attn_implementation=attention,
        )
        lora = peft.LoraConfig(r=16, target_modules=TARGETS, task_type="CAUSAL_LM")
        return peft.get_peft_model(model, lora), transformers.AutoTokenizer.from_pretrained(folder)

    def seconds(self, steps):
        import datasets
        import torch
        import transformers
        import trl

        work, times, on_gpu = self.work, [], torch.cuda.is_available()

        class Clock(transformers.TrainerCallback):
            def on_step_end(self, *_, **__):
                if on_gpu:
                    torch.cuda.synchronize()
                times.append(time.perf_counter())

            on_train_begin = on_step_end

        settings = {"max_steps": steps, "bf16": on_gpu, "report_to": "none", "save_strategy": "no"}
        settings |= {"gradient_checkpointing": False, "disable_tqdm": True} | self.options
        if work.method == "dpo":
            make, config = trl.DPOTrainer, trl.DPOConfig
            settings |= {"max_length": SIDE, "pad_to_multiple_of": SIDE}
            settings |= {"per_device_train_batch_size": ROWS, "gradient_accumulation_steps": 1}
        else:
            make, config = functools.partial(trl.GRPOTrainer, reward_funcs=reward), trl.GRPOConfig
            settings |= {"num_generations": SAMPLES, "max_completion_length": work.new, "beta": 0.0}
            settings |= {
                "per_device_train_batch_size": SAMPLES,
                "gradient_accumulation_steps": ROWS,
            }
        with tempfile.TemporaryDirectory() as out:
            make(
                model=self.model,
                args=config(out, **settings),
                train_dataset=datasets.Dataset.from_list(work.rows()),
                processing_class=self.tokenizer,
                callbacks=[Clock()],
            ).train()
        if "ref" in self.model.peft_config:  # TRL's copy, which the next trainer makes again.
            self.model.delete_adapter("ref")
        if on_gpu:
            torch.cuda.empty_cache()
        return np.diff(times).tolist()

    def peak(self):
        import torch

        return torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0


class Unsloth(Trl):
    def load(self, folder):
        os.environ["UNSLOTH_DECODE_CUDA_GRAPHS"] = "1"
        return unsloth_model(
            folder,
            2 * SIDE,
            16,
            checkpointing=self.options.get("gradient_checkpointing", False) and "unsloth",
        )


CONTESTANTS = {
    "jgemma": Jgemma,
    "trl": Trl,
    "trl-liger": functools.partial(Trl, use_liger_kernel=True),
    "unsloth": Unsloth,
    "unsloth-checkpointing": functools.partial(Unsloth, gradient_checkpointing=True),
}


def measure(trainer, work):
    seconds = statistics.median(trainer.seconds(work.steps))
    return {"speed": work.tokens / seconds, "seconds": seconds, "peak": trainer.peak()}


def columns(name, result, work):
    return {"Seconds": f"{result['seconds']:.3f}", "Peak GiB": f"{result['peak'] / 2**30:.1f}"}


if __name__ == "__main__":
    contest.main(__doc__, CONTESTANTS, Work, measure, columns)
