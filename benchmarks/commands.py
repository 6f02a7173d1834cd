"""Time whole commands on a checkpoint of Gemma 2 2B's shape, start-up and compilation included.

    python -m benchmarks.commands first-step TOKENIZER CHATS.jsonl
    python -m benchmarks.commands epoch TOKENIZER CHATS.jsonl [jgemma] [unsloth]

TOKENIZER is a folder with a Gemma tokenizer and chat template. For `epoch`, the `messages` rows
of CHATS are repeated to 5 million tokens. Every command starts with empty compile caches, except
the second of `first-step`.
"""

import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.trainers import unsloth_model
from benchmarks.workload import checkpoint

EPOCH_TOKENS = 5_000_000
CACHES = ("XDG_CACHE_HOME", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")


def finetune(model, chats, out, *more):
    shape = "--batch-size", "4", "--max-length", "2048"
    return "jgemma", "finetune", model, chats, "--out", out, *shape, *more


def tune_in_unsloth(folder, chats, out):
    """As Unsloth's guide does it, with TRL's packing on."""
    model, tokenizer = unsloth_model(folder, 2048, 16)
    import datasets
    import trl

    rows = datasets.load_dataset("json", data_files=chats, split="train").map(
        lambda rows: {"text": tokenizer.apply_chat_template(rows["messages"], tokenize=False)},
        batched=True,
        remove_columns=["messages"],
    )
    settings = trl.SFTConfig(
        out,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=1,
        max_length=2048,
        packing=True,
        num_train_epochs=1,
        learning_rate=2e-4,
        report_to="none",
        bf16=True,
    )
    trl.SFTTrainer(model, args=settings, train_dataset=rows, processing_class=tokenizer).train()
    model.save_pretrained(out)


def with_caches_in(folder):
    return os.environ | {variable: str(folder / variable) for variable in CACHES}


def timed(name, command, caches):
    start = time.time()
    subprocess.run([sys.executable, "-m", *command], env=with_caches_in(caches), check=True)
    print(f"{name}: {time.time() - start:.1f} s", flush=True)
    return start


def first_step(model, chats, scratch):
    for name in ("cold", "warm"):
        start = timed(name, finetune(model, chats, scratch / name, "--steps", "1"), scratch)
        logged = (scratch / name / "metrics.jsonl").stat().st_mtime
        print(f"{name}: the first step was logged at {logged - start:.1f} s", flush=True)


def epoch(model, chats, scratch, *names):
    from jgemma import data
    from jgemma.api.finding import Found

    tokens = len(data.prepare(chats, Found(model).tokenizer(), max_length=2048).tokens)
    copies, repeated = math.ceil(EPOCH_TOKENS / tokens), scratch / "chats.jsonl"
    repeated.write_text((Path(chats).read_text().strip() + "\n") * copies)
    print(f"{copies * tokens:,} tokens", flush=True)
    commands = {
        "jgemma": finetune(model, repeated, scratch / "ours"),
        "unsloth": (__spec__.name, "unsloth", model, repeated, scratch / "theirs"),
    }
    for name in names or commands:
        timed(name, commands[name], scratch / name)


if __name__ == "__main__":
    if sys.argv[1] == "unsloth":
        sys.exit(tune_in_unsloth(*sys.argv[2:]))
    task, tokenizer, chats, *rest = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        run = {"first-step": first_step, "epoch": epoch}[task]
        run(checkpoint("gemma-2-2b", tokenizer), chats, Path(scratch), *rest)
