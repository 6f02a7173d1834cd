"""Tuning for 4 bits, beside rounding afterwards, by loss on held-out rows."""

import json
from pathlib import Path

import jgemma
from jgemma import lora

rows = list(map(json.loads, Path(__file__).with_name("demo.jsonl").read_text().splitlines()))
train, held_out = rows[:80], rows[80:]
model = jgemma.load("HuggingFaceTB/SmolLM2-135M-Instruct")
settings = {"steps": 20, "max_length": 256, "batch_size": 1, "learning_rate": 1e-3}

plain = jgemma.finetune(model, train, out="runs/plain", **settings)
aware = jgemma.finetune(model, train, out="runs/qat", qat="int4", **settings)
models = {"unrounded": plain, "rounded": lora.rounded(plain, "int4"), "QAT": aware}
for name, each in models.items():
    print(f"{name}: {jgemma.evaluate(each, held_out, max_length=256)['loss']:.3f}")
