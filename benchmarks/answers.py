"""Check that jgemma trains as transformers with PEFT does, and what each quantisation costs.

    python -m benchmarks.answers MODEL DATA.json [--pretrain TEXT]

Both start from one adapter and take 50 steps on the same batches. The last 100 rows of DATA are
held out. With `--pretrain`, MODEL gives only the tokenizer, and a small Gemma 2 is first trained
on the file TEXT, for a machine that has no real weights.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

import jgemma
from jgemma import data, lora
from jgemma.train.schedule import lay_out
from jgemma.train.settings import Settings

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = "bfloat16" if DEVICE == "cuda" else "float32"
SETTINGS = {"steps": 50, "max_length": 256, "packing": False, "learning_rate": 5e-4}
SETTINGS["batch_size"] = 8 if DEVICE == "cuda" else 1
SMALL = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 4, "head_dim": 64}


def pretrain(source, text, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    ids = torch.tensor(tokenizer(Path(text).read_text()).input_ids, device=DEVICE)
    torch.manual_seed(0)
    config = transformers.Gemma2Config(vocab_size=262144, query_pre_attn_scalar=64, **SMALL)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    for _ in range(300):
        rows = ids[torch.randint(len(ids) - 256, (4, 1)) + torch.arange(256)]
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(input_ids=rows, labels=rows).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"Pretrained to a loss of {loss.item():.2f}.")
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def their_losses(base, adapter, schedule, batches):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        base, dtype=DTYPE, device_map=DEVICE, attn_implementation="eager"
    )
    model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, weight_decay=0)
    for step, batch in enumerate(batches, 1):
        length = np.count_nonzero(batch.segments, axis=1).max()
        tokens, labels = (
            torch.tensor(x[:, :length], device=DEVICE).long() for x in (batch.tokens, batch.labels)
        )
        logits = model(input_ids=tokens).logits.flatten(0, 1).float()
        loss = torch.nn.functional.cross_entropy(logits, labels.flatten(), ignore_index=-1)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.param_groups[0]["lr"] = schedule.learning_rate(step)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def main(base, rows, folder):
    train, held_out = rows[:-100], rows[-100:]
    for kind in (None, "nf4", "int8", "fp8"):
        model = lora.add(jgemma.load(base, dtype=DTYPE, quantize=kind))
        run = folder / str(kind)
        tuned = jgemma.finetune(model, train, out=run, **SETTINGS)
        before, after = (jgemma.evaluate(m, held_out, max_length=256) for m in (model, tuned))
        print(f"{kind or DTYPE}: held-out loss {before['loss']:.4f}, tuned {after['loss']:.4f}")
        if kind is None:
            ours = [json.loads(line)["loss"] for line in (run / "metrics.jsonl").open()]
            adapter = jgemma.export(model, folder / "adapter", format="peft")
            examples = data.prepare(train, model.tokenizer, max_length=256)
            theirs = list(their_losses(base, adapter, *lay_out(examples, Settings(**SETTINGS))))
            gap = np.abs(np.divide(ours, theirs) - 1).max()
            print(f"Largest gap from transformers with PEFT in {len(ours)} steps: {gap:.4%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--pretrain")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if given.pretrain:
            given.model = pretrain(given.model, given.pretrain, Path(scratch, "base"))
        main(given.model, json.loads(given.data.read_text()), Path(scratch))
