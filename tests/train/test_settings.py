import pytest

from jgemma import JGemmaError
from jgemma.train.schedule import Schedule, default_batch_size
from jgemma.train.settings import Settings


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"learning_rat": 1}, "Did you mean learning_rate"),
        ({"rank": 0}, "rank must be a whole number of 1 or more"),
        ({"rank": 2.5}, "rank must be a whole"),
        ({"epochs": float("nan")}, "epochs must be a number above 0"),
        ({"steps": True}, "steps must be"),
        ({"steps": 3, "epochs": 1}, "not both"),
        ({"packing": "no"}, "packing must be"),
        ({"targets": []}, "targets must name"),
        ({"memory_limit": "lots"}, "such as 16GiB"),
    ],
)
def test_bad_settings(given, message):
    with pytest.raises(JGemmaError, match=message):
        Settings.checked(**given)


@pytest.mark.parametrize("limit", [16, "16GiB", "16384 MiB", 16 * 2**30])
def test_spellings_of_a_size(limit):
    assert Settings.checked(memory_limit=limit).memory_limit == 16 * 2**30


def test_every_step_has_a_learning_rate_above_zero():
    rates = [Schedule(1, 8, 6, 2, 1.0).learning_rate(step) for step in range(1, 7)]
    assert rates == pytest.approx([1 / 3, 2 / 3, 1, 3 / 4, 1 / 2, 1 / 4])


def test_the_default_batch_shrinks_for_a_small_data_set():
    assert [default_batch_size(512, rows) for rows in (10, 250, 10**6)] == [1, 4, 16]
