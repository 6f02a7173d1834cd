import functools

import jax
import numpy as np
import pytest

import jgemma
from jgemma import program_cache
from jgemma.api import evaluation
from jgemma.train import tuner
from jgemma.train.optimizer import Optimizer
from jgemma.train.settings import Settings
from tests import tiny
from tests.formats import folders
from tests.text.tiny import write_tokenizer


@pytest.fixture
def traces(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(program_cache, "_is_on", lambda: True)
    seen, begin = [], tuner._begin
    monkeypatch.setattr(tuner, "_begin", lambda *inputs: seen.append(1) or begin(*inputs))
    return seen


def begin(rank=2, **settings):
    from jgemma import lora

    trained, _ = lora.split(lora.Stacked.of(lora.add(tiny.decoder("llama"), rank)))
    recipe = Optimizer.of(Settings(**settings)), None
    return jax.tree.leaves(program_cache.compiled(tuner._beginning, recipe, trained)(trained))


def test_only_the_same_recipe_and_inputs_skip_tracing(traces, tmp_path):
    first, second = begin(), begin()
    assert len(traces) == 1
    jax.tree.map(np.testing.assert_array_equal, first, second)
    begin(rank=3), begin(optimizer="lion")
    assert len(traces) == 3
    for path in (tmp_path / "jgemma/programs").iterdir():
        path.write_bytes(path.read_bytes()[:99])
    jax.tree.map(np.testing.assert_array_equal, first, begin())


def own_optimizer(learning_rate):
    import optax

    return optax.sgd(learning_rate)


def test_a_users_code_is_always_traced(traces):
    begin(optimizer=own_optimizer), begin(optimizer=own_optimizer)
    assert len(traces) == 2


def test_evaluation_is_traced_once_for_all_processes(traces, monkeypatch, tmp_path):
    model = jgemma.load(write_tokenizer(folders.save(tmp_path / "base")))
    seen, build = [], evaluation._jitted

    @functools.wraps(build)
    def counted(*recipe):
        seen.append(recipe)
        return build(*recipe)

    monkeypatch.setattr(evaluation, "_jitted", counted)
    first = jgemma.evaluate(model, [{"text": "a b c"}])
    program_cache._held.cache_clear()
    assert jgemma.evaluate(jgemma.load(tmp_path / "base"), [{"text": "a b c"}]) == first
    assert len(seen) == 1
