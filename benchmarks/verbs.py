"""Time every verb as users call it, on a small input and a large one, start-up included.

    python -m benchmarks.verbs MODEL CHATS.jsonl [--tokenizer FOLDER] [--rows N] [VERB ...]

MODEL is a folder, or one of the published shapes with a TOKENIZER. The small input is the first
chat. The large one is N chats, repeated as need be, and for `preview` 100 MB of them. Each command
runs with empty caches and then again. The Python column is a second call in one process.
"""

import argparse
import itertools
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from benchmarks.commands import with_caches_in
from benchmarks.workload import checkpoint

JGEMMA = sys.executable, "-m", "jgemma"


def inputs(chats, rows, scratch):
    lines = Path(chats).read_text().strip().split("\n")
    counts = {"small": 1, "large": rows, "huge": 10**8 * len(lines) // Path(chats).stat().st_size}
    for name, count in counts.items():
        chosen = itertools.islice(itertools.cycle(lines), count)
        (scratch / f"{name}.jsonl").write_text("\n".join(chosen))
    text = " ".join(x["content"] for line in lines for x in json.loads(line)["messages"])
    return {"small": ("Hi", 8), "large": ("Summarise this at length.\n" + text[:8000], 128)}


def jobs(model, prompts, scratch):
    """Each verb and size: the command's arguments, and the same as a function of the package."""
    out = scratch / "out"
    yield "--help", "", ["--help"], None
    for size, file in (("small", "small"), ("large", "huge")):
        yield "preview", size, ["preview", model, scratch / f"{file}.jsonl"], None
    for size, (prompt, new) in prompts.items():
        command = ["generate", model, prompt, "--max-new-tokens", new, "--temperature", 0]
        yield "generate", size, command, ("generate", prompt, {"max_new_tokens": new})
    for size in prompts:
        data = scratch / f"{size}.jsonl"
        yield "evaluate", size, ["evaluate", model, data], ("evaluate", data, {})
        yield (
            "finetune",
            size,
            ["finetune", model, data, "--out", out],
            ("finetune", data, {"out": out}),
        )
    for format in ("hf", "gguf"):
        command = ["export", model, out, "--format", format]
        yield "export", format, command, ("export", out, {"format": format})


def seconds(work, scratch):
    shutil.rmtree(scratch / "out", ignore_errors=True)
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def with_empty_caches(scratch):
    shutil.rmtree(scratch / "caches", ignore_errors=True)
    return with_caches_in(scratch / "caches")


def in_python(model, verb, argument, options, scratch):
    import jgemma

    loaded = jgemma.load(model)
    calls = (
        seconds(lambda: getattr(jgemma, verb)(loaded, argument, **options), scratch) for _ in "12"
    )
    print([*calls][-1])


def time_verb(model, command, call, scratch):
    options = {"env": with_empty_caches(scratch), "text": True, "capture_output": True}

    def run(*arguments):
        result = subprocess.run(list(map(str, arguments)), **options)
        return sys.exit(result.stderr) if result.returncode else result.stdout

    times = [seconds(lambda: run(*JGEMMA, *command), scratch) for _ in ("cold", "warm")]
    if call:
        code = f"from pathlib import *; from {__spec__.name} import in_python"
        times.append(
            float(run(sys.executable, "-c", f"{code}; in_python{(model, *call, scratch)}"))
        )
    return times


def time_server(model, prompts, scratch):
    environment = with_empty_caches(scratch)
    times = {name: [] for name in ("start", *prompts)}
    for _ in ("cold", "warm"):
        start, command = (
            time.perf_counter(),
            [*JGEMMA, "serve", model, "--port", "0", "--name", "m"],
        )
        with subprocess.Popen(
            command, env=environment, stderr=subprocess.PIPE, text=True
        ) as server:
            try:
                url = next(x for line in server.stderr for x in re.findall(r"http://\S+", line))
                times["start"].append(time.perf_counter() - start)
                for size, (prompt, new) in prompts.items():
                    body = {"model": "m", "messages": [{"role": "user", "content": prompt}]}
                    body = json.dumps(body | {"max_tokens": new, "temperature": 0}).encode()
                    start = time.perf_counter()
                    urllib.request.urlopen(f"{url}/chat/completions", body).read()
                    times[size].append(time.perf_counter() - start)
            finally:
                server.terminate()
    return times


def show(*cells):
    print("|", " | ".join(x if isinstance(x, str) else f"{x:.2f}" for x in cells), "|", flush=True)


def main(scratch):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("chats")
    parser.add_argument("verbs", nargs="*")
    parser.add_argument("--tokenizer")
    parser.add_argument("--rows", type=int, default=500)
    given = parser.parse_intermixed_args()
    model, prompts = (
        checkpoint(given.model, given.tokenizer),
        inputs(given.chats, given.rows, scratch),
    )
    show("Verb", "Input", "Command, cold", "Command, warm", "Python")
    show(*["---"] * 5)
    for verb, size, command, call in jobs(model, prompts, scratch):
        if verb in (given.verbs or [verb]):
            show(verb, size, *time_verb(model, command, call, scratch))
    if "serve" in (given.verbs or ["serve"]):
        for name, times in time_server(model, prompts, scratch).items():
            show("serve", name, *times)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
