import jax
import numpy as np
import pytest

from jgemma.attention import causal_spans, segment_spans
from jgemma.errors import JGemmaError


def keys_seen(spans):
    return [list(range(*ends)) for ends in zip(*np.asarray(spans)[:, 0], strict=True)]


def test_a_window_counts_the_query():
    spans = causal_spans(np.array([[9, 2, -1]]), window=4)
    assert keys_seen(spans) == [[6, 7, 8, 9], [0, 1, 2], []]


def test_without_a_window_a_query_sees_every_earlier_key():
    assert keys_seen(causal_spans(np.array([[0, 3]]))) == [[0], [0, 1, 2, 3]]


def test_segments_see_only_themselves_and_padding_sees_nothing():
    spans = jax.jit(segment_spans)(np.array([[0, 0, 1, 1, 2, 1, 1, 0]]))
    assert keys_seen(spans) == [[], [], [2], [2, 3], [4], [5], [5, 6], []]


def test_a_window_applies_inside_each_segment():
    spans = segment_spans(np.array([[1, 1, 1, 2, 2, 0]]), window=2)
    assert keys_seen(spans) == [[0], [0, 1], [1, 2], [3], [3, 4], []]


def test_an_empty_window_is_refused():
    with pytest.raises(JGemmaError, match="window=0"):
        causal_spans(np.array([[0]]), window=0)
