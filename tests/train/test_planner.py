import pytest

from benchmarks.workload import MODELS
from jgemma import JGemmaError, lora
from jgemma.api.finetuning import plan
from jgemma.config import parse_config
from jgemma.train import planner
from jgemma.train.settings import Settings
from jgemma.train.tuner import Tuner
from tests import tiny

GEMMA = parse_config(MODELS["gemma-2-2b"])
WORK = {"dtype": "bfloat16", "batch_size": 4, "max_length": 2048}


def test_with_room_nothing_is_recomputed():
    chosen = plan(GEMMA, memory_limit="80GiB", **WORK)
    assert (chosen.micro_batches, chosen.recompute.layers) == (1, 0)
    assert "4 x 2,048 tokens a step, nothing recomputed" in str(chosen)


def test_less_room_gives_smaller_plans_that_fit():
    limits = (24, 12, 8, 7)
    chosen = [plan(GEMMA, memory_limit=limit, **WORK) for limit in limits]
    assert all(each.memory <= limit * 2**30 for each, limit in zip(chosen, limits, strict=True))
    assert chosen[-1].micro_batches > 1
    assert chosen[-1].recompute.layers > 0


def test_a_refusal_names_a_length_that_fits():
    with pytest.raises(JGemmaError, match=r"8,192 tokens needs .* max_length=(\d+) would") as error:
        plan(GEMMA, dtype="bfloat16", max_length=8192, memory_limit=6.2)
    fitting = int(str(error.value).split("max_length=")[1].split()[0])
    assert plan(GEMMA, dtype="bfloat16", max_length=fitting, memory_limit=6.2).length == fitting
    with pytest.raises(JGemmaError, match=r"weights alone take 4\.9 GiB"):
        plan(GEMMA, memory_limit=3, **WORK)


def test_the_compiler_overrules_an_estimate_that_was_too_low(monkeypatch):
    decoder, limit = lora.add(tiny.decoder("llama")), 2**30
    first = planner.plans(decoder, 4, 2048, limit)[0]
    excess = limit - first.memory + 1
    monkeypatch.setattr(Tuner, "compile", lambda _, plan, like: plan.memory + excess)
    fitted = Tuner(decoder, Settings(memory_limit=limit)).fit(4, 2048)
    assert fitted.memory <= limit
    assert (fitted.micro_batches, fitted.recompute) != (first.micro_batches, first.recompute)
