"""Time loading a checkpoint and exporting it with adapters merged, beside transformers and PEFT.

    python -m benchmarks.files [--model gemma-2-9b] [CONTESTANT ...]

Loading ends when every weight has been read: on a CPU, transformers only maps the file until a
weight is used. Host memory is the process's peak, which on a CPU includes the model.
"""

import dataclasses
import resource
import tempfile
import time

from benchmarks import contest
from benchmarks.trainers import TARGETS
from benchmarks.workload import checkpoint


@dataclasses.dataclass(frozen=True)
class Work:
    model: str = "gemma-2-9b"


class Jgemma:
    def __init__(self, work):
        import jax

        from jgemma.api import exporting, loading

        jax.devices()
        self.verbs, self.folder = (loading.load, exporting.export), checkpoint(work.model)

    def load(self):
        return self.verbs[0](self.folder, dtype="bfloat16")

    def tune(self, model):
        import jax

        from jgemma import lora

        adapters, frozen = lora.split(lora.add(model))
        return lora.merge(jax.tree.map(lambda x: x + 0.01, adapters), frozen)

    def export(self, model, out):
        self.verbs[1](model, out, dtype="bfloat16")


class Transformers:
    def __init__(self, work):
        import torch
        import transformers

        self.loader, self.folder = transformers.AutoModelForCausalLM, checkpoint(work.model)
        self.device = torch.zeros(1, device="cuda" if torch.cuda.is_available() else "cpu").device

    def load(self):
        model = self.loader.from_pretrained(self.folder, dtype="bfloat16", device_map=self.device)
        for weight in model.parameters():
            weight.detach().flatten()[::2048].sum().item()  # One value from each page.
        return model

    def tune(self, model):
        import peft

        settings = peft.LoraConfig(r=16, target_modules=TARGETS, init_lora_weights=False)
        return peft.get_peft_model(model, settings)

    def export(self, model, out):
        model.merge_and_unload().save_pretrained(out, max_shard_size="5GB")


def measure(contestant, work):
    start = time.perf_counter()
    model = contestant.load()
    loading, model = time.perf_counter() - start, contestant.tune(model)
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        contestant.export(model, out)
        exporting = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {"speed": 1 / (loading + exporting), "load": loading, "export": exporting, "peak": peak}


def columns(name, result, work):
    seconds = {f"{verb.title()}, s": f"{result[verb]:.1f}" for verb in ("load", "export")}
    return seconds | {"Host GiB": f"{result['peak'] / 2**30:.1f}"}


if __name__ == "__main__":
    contestants = {"jgemma": Jgemma, "transformers": Transformers}
    contest.main(__doc__, contestants, Work, measure, columns, unit=None)
