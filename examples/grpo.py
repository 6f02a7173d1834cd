"""Learn from a reward: to answer in one short sentence. The rows are made here."""

import random

import jgemma

things = ["river", "cat", "bridge", "piano", "cloud", "spoon", "forest", "train", "lamp", "bee"]
things += ["desert", "clock", "apple", "ship", "book", "star", "chair", "wolf", "road", "coin"]
forms = ["What is a {}?", "Describe a {}.", "Tell me about a {}.", "What is a {} for?"]
random.Random(0).shuffle(things)
train, held_out = (
    [{"prompt": form.format(thing)} for thing in part for form in forms]
    for part in (things[:12], things[12:])
)
LENGTH = 24


def reward(completions, completion_ids, **_):
    """1 for a reply that ends by itself, with a full stop, in under LENGTH tokens."""
    pairs = zip(completions, completion_ids, strict=True)
    return [len(ids) < LENGTH and text.endswith(".") for text, ids in pairs]


def score(model):
    prompts = [row["prompt"] for row in held_out]
    replies = jgemma.generate(model, prompts, max_new_tokens=LENGTH, temperature=0)
    return sum(reward([x.text for x in replies], [x.tokens for x in replies])) / len(replies)


model = jgemma.load("HuggingFaceTB/SmolLM2-135M-Instruct")
settings = {"steps": 16, "batch_size": 3, "max_new_tokens": LENGTH, "learning_rate": 1e-3}
tuned = jgemma.finetune(model, train, out="runs/grpo", method="grpo", rewards=[reward], **settings)
print(f"Held-out reward: {score(model):.2f} before, {score(tuned):.2f} after")
