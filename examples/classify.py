"""Train a classifier: python examples/classify.py TRAIN.csv TEST.csv, with `text` and `label`."""

import sys

import jgemma

train, test = sys.argv[1:]
model = jgemma.load("HuggingFaceTB/SmolLM2-135M-Instruct")
settings = {"max_length": 256, "batch_size": 2, "learning_rate": 1e-3}
tuned = jgemma.finetune(model, train, out="runs/classify", method="classify", **settings)
print(jgemma.evaluate(tuned, test, max_length=256))
print(jgemma.predict(tuned, "My card has still not arrived."))
