"""Learn preferences: python examples/dpo.py PAIRS.json, with `chosen` and `rejected`."""

import sys

import jgemma

model = jgemma.load("HuggingFaceTB/SmolLM2-135M-Instruct")
settings = {"max_length": 1024, "batch_size": 1, "eval_share": 0.3, "eval_every": 1000}
jgemma.finetune(model, sys.argv[1], out="runs/dpo", method="dpo", **settings)
