import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.parsers import PARSERS, feed


@pytest.mark.parametrize("name", PARSERS)
def test_a_good_input_is_taken(name):
    assert feed(name, PARSERS[name][1]()[0])


@pytest.mark.parametrize("name", PARSERS)
@given(st.data())
def test_a_damaged_input_is_taken_rightly_or_refused_clearly(name, data):
    good = data.draw(st.sampled_from(PARSERS[name][1]()))
    start = data.draw(st.integers(0, len(good)))
    stop = start + data.draw(st.integers(0, 4))
    feed(name, good[:start] + data.draw(st.binary(max_size=4)) + good[stop:])  # which asserts
