"""Running contestants side by side, each in a process of its own."""

import argparse
import dataclasses
import json
import multiprocessing
import os

from benchmarks.workload import checkpoint


def _compete(make, measure, work, pipe):
    contestant = make(work)
    pipe.send("ready")
    pipe.recv()
    pipe.send(measure(contestant, work))


def _reply(pipe):
    try:
        return pipe.recv()
    except EOFError:  # Its traceback is on standard error.
        return None


def _heat(makers, measure, work):
    """All get ready at once. Then each is measured with the rest idle, and leaves."""
    spawn, entered = multiprocessing.get_context("spawn"), {}
    for name, make in makers.items():
        ours, theirs = spawn.Pipe()
        entered[name] = spawn.Process(target=_compete, args=(make, measure, work, theirs)), ours
        entered[name][0].start()
        theirs.close()
    for name in [name for name, (_, pipe) in entered.items() if _reply(pipe)]:
        process, pipe = entered[name]
        pipe.send("go")
        result = _reply(pipe)
        process.join(2)
        process.kill()
        if result:
            print(json.dumps({"name": name, **result}), flush=True)
            yield name, result


def main(description, contestants, work_type, measure, columns, unit="Tokens/s"):
    """Print a table. `measure` gives a dict with a `speed`, and `columns` turns it into cells."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", help=", ".join(contestants))
    parser.add_argument("--together", type=int, default=1, help="how many get ready at once")
    for field in dataclasses.fields(work_type):
        flag = "--" + field.name.replace("_", "-")
        parser.add_argument(flag, type=field.type, default=field.default)
    arguments = vars(parser.parse_args())
    names, together = arguments.pop("names") or list(contestants), arguments.pop("together")
    work, results = work_type(**arguments), {}
    # Memory that is taken piece by piece leaves no room for a step that needs most of the card.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = str(together == 1).lower()
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.92")
    if not all(name.startswith("jgemma") for name in names):
        checkpoint(work.model, getattr(work, "text", None) and work.tokenizer)
    for start in range(0, len(names), together):
        results |= _heat({x: contestants[x] for x in names[start:][:together]}, measure, work)

    print(work)
    ours = results.get("jgemma", {}).get("speed")
    for index, name in enumerate(sorted(results, key=lambda name: -results[name]["speed"])):
        speed = results[name]["speed"]
        ratio = f"{ours / speed:.2f}" if ours and not name.startswith("jgemma") else ""
        row = {"Contestant": name} | ({unit: f"{speed:,.1f}"} if unit else {})
        row |= {"jgemma's ratio": ratio} | columns(name, results[name], work)
        for cells in ([row, ["---"] * len(row)] if index == 0 else []) + [row.values()]:
            print("|", " | ".join(cells), "|")
    for name in sorted(set(names) - results.keys()):
        print(name, "failed.")
