import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jgemma.data import prepare
from jgemma.train.schedule import lay_out
from jgemma.train.settings import Settings


def unpacked(lengths, limit, **chosen):
    """Example i is the token i, repeated."""
    rows = [{"tokens": [i] * length} for i, length in enumerate(lengths)]
    examples = prepare(rows, None, max_length=limit)
    return lay_out(examples, Settings.checked(packing=False, **chosen))


def members(batch):
    return batch.tokens[(batch.positions == 0) & (batch.segments > 0)].tolist()


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(2, 300), min_size=1, max_size=30), st.integers(1, 8))
def test_without_packing_a_step_has_batch_size_whole_examples(lengths, size):
    schedule, batches = unpacked(lengths, 600, batch_size=size, epochs=2)
    steps = [members(batch) for batch in batches]
    assert schedule.batch_size == size
    assert all(len(step) == size for step in steps[:-1])
    for epoch in np.reshape(np.concatenate(steps), (2, -1)):
        assert sorted(epoch) == list(range(len(lengths)))
    assert sum((batch.segments > 0).sum() for batch in batches) == 2 * sum(lengths)
    assert {batch.tokens.shape[1] for batch in batches} == {schedule.length}
    assert schedule.length <= 600


@pytest.mark.parametrize(
    ("limit", "shape"), [(2048, (1, 1152)), (1024, (4, 1024)), (1000, (8, 1000))]
)
def test_one_long_example_does_not_pad_all_the_others(limit, shape):
    _, batches = unpacked([1000] + [20] * 63, limit, batch_size=8)
    assert batches[0].tokens.shape == shape


def test_the_layout_does_not_change_which_examples_a_step_has():
    lengths = [1000] + [20] * 63
    apart, joined = (unpacked(lengths, limit, batch_size=8)[1] for limit in (1000, 2048))
    assert list(map(members, apart)) == list(map(members, joined))
