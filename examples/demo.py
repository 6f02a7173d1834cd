"""The main job in small: teach a model to answer as a ship's captain, and export it."""

from pathlib import Path

import jgemma

QUESTION = "What is the tallest animal?"
DATA = Path(__file__).with_name("demo.jsonl")
OUT = Path("runs/demo")

model = jgemma.load("HuggingFaceTB/SmolLM2-135M-Instruct")
before = jgemma.generate(model, QUESTION, max_new_tokens=40)

tuned = jgemma.finetune(model, DATA, out=OUT / "run", steps=30, learning_rate=1e-3)
after = jgemma.generate(tuned, QUESTION, max_new_tokens=40)
folder = jgemma.export(tuned, OUT / "hf", overwrite=True)

print(f"\n{QUESTION}\nBefore: {before}\nAfter:  {after}\n\ntransformers can load {folder}")
