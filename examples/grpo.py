"""Learn from a reward: to give a sum as a bare number. The rows are made here."""

import random

import jgemma

sums = [(a, b) for a in range(10) for b in range(10)]
random.Random(0).shuffle(sums)
rows = [{"prompt": f"{a} + {b} = ? Reply with the number alone.", "total": a + b} for a, b in sums]
train, held_out = rows[:70], rows[70:]


def reward(completions, total, **_):
    """A half for starting with a digit, and a half for being the sum and nothing else."""
    replies = [text.strip() for text in completions]
    return [(x[:1].isdigit() + (x == str(y))) / 2 for x, y in zip(replies, total, strict=True)]


def score(model):
    replies = jgemma.generate(model, [row["prompt"] for row in held_out], max_new_tokens=4)
    return sum(reward([str(x) for x in replies], [row["total"] for row in held_out])) / len(replies)


model = jgemma.load("HuggingFaceTB/SmolLM2-135M-Instruct")
settings = {"steps": 16, "batch_size": 2, "max_new_tokens": 4, "learning_rate": 1e-3}
tuned = jgemma.finetune(model, train, out="runs/grpo", method="grpo", rewards=[reward], **settings)
print(f"Held-out reward: {score(model):.2f} before, {score(tuned):.2f} after")
