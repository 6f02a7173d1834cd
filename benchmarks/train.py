"""Time a training step of jgemma and of its peers, and print a table.

    python -m benchmarks.train [--model gemma-3-1b --rows 16 --length 512] [CONTESTANT ...]

A figure is the median of 3 runs of steps queued back to back, after 2 steps of warm-up. With
`--together N`, N contestants load and compile at once; each is still timed with the rest idle.
"""

import argparse
import dataclasses
import functools
import json
import math
import multiprocessing
import os
import statistics
import time

from benchmarks.trainers import Jgemma, Transformers, Unsloth
from benchmarks.workload import Work, checkpoint

# Those that need the most memory come last, when the others have left the card.
CONTESTANTS = {
    "jgemma-9GiB": functools.partial(Jgemma, memory_limit="9GiB"),
    "unsloth": Unsloth,
    "unsloth-nf4": functools.partial(Unsloth, nf4=True),
    "jgemma-nf4": functools.partial(Jgemma, quantize="nf4"),
    "jgemma-int8": functools.partial(Jgemma, quantize="int8"),
    "jgemma-fp8": functools.partial(Jgemma, quantize="fp8"),
    "jgemma": Jgemma,
    "unsloth-no-checkpointing": functools.partial(Unsloth, checkpointing=False),
    "transformers-compiled": functools.partial(Transformers, compiled=True),
    "liger": functools.partial(Transformers, liger=True),
    "transformers": Transformers,
}
# The best rates of a large matmul that were measured on an H100, in operations a second.
H100 = {"bfloat16": 759e12, "fp8": 1605e12}
RUN_SECONDS = 0.5
LONG_STEP_SECONDS = 4  # Such a step is timed once.


def compete(name, work, pipe):
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", XLA_PYTHON_CLIENT_MEM_FRACTION="0.92")
    trainer = CONTESTANTS[name](work)
    pipe.send("ready")
    pipe.recv()

    def seconds_each(steps):
        start = time.perf_counter()
        losses = [trainer.step() for _ in range(steps)]
        assert 0 < float(losses[-1]) < float("inf"), "the loss is not finite"
        return (time.perf_counter() - start) / steps

    seconds_each(1)
    if (seconds := seconds_each(1)) < LONG_STEP_SECONDS:
        steps = math.ceil(RUN_SECONDS / seconds)
        seconds = statistics.median(seconds_each(steps) for _ in range(3))
    speed = work.rows * work.length / seconds
    pipe.send({"speed": speed, "peak": trainer.peak(), "note": trainer.note})


def measure(names, work):
    """The result of each contestant that runs to the end."""
    spawn, entered = multiprocessing.get_context("spawn"), {}
    for name in names:
        ours, theirs = spawn.Pipe()
        entered[name] = spawn.Process(target=compete, args=(name, work, theirs)), ours
        entered[name][0].start()
        theirs.close()

    def reply(pipe):
        try:
            return pipe.recv()
        except EOFError:  # Its traceback is on standard error.
            return None

    for name in [name for name, (_, pipe) in entered.items() if reply(pipe)]:
        process, pipe = entered[name]
        pipe.send("go")
        result = reply(pipe)
        process.join(2)
        process.kill()
        if result:
            print(json.dumps({"name": name, **result}), flush=True)
            yield name, result


def table(results, names, work):
    ours = results.get("jgemma", {}).get("speed")
    yield "| Contestant | Tokens/s | jgemma's ratio | Of an H100's limit | Peak GiB | Notes |"
    yield "| --- " * 6 + "|"
    for name in sorted(names, key=lambda name: -results.get(name, {}).get("speed", 0)):
        if name not in results:
            yield f"| {name} | fails | | | | |"
            continue
        speed, peak, note = results[name].values()
        ratio = f"{ours / speed:.2f}" if ours and not name.startswith("jgemma") else ""
        share = speed * work.flops / H100["fp8" if "fp8" in name else "bfloat16"]
        usage = f"{share:.0%} | {peak / 2**30:.1f}" if peak else " | "
        yield f"| {name} | {speed:,.0f} | {ratio} | {usage} | {note} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contestants", nargs="*", help=", ".join(CONTESTANTS))
    parser.add_argument("--together", type=int, default=1)
    for field in dataclasses.fields(Work):
        parser.add_argument(
            "--" + field.name.replace("_", "-"), type=field.type, default=field.default
        )
    arguments = vars(parser.parse_args())
    names, together = arguments.pop("contestants") or list(CONTESTANTS), arguments.pop("together")
    work, results = Work(**arguments), {}
    if not all(name.startswith("jgemma") for name in names):
        checkpoint(work.model)
    for start in range(0, len(names), together):
        results |= measure(names[start : start + together], work)
    print(work, *table(results, names, work), sep="\n")


if __name__ == "__main__":
    main()
