from hypothesis import given
from hypothesis import strategies as st

from rp2_utils.corpus.permutation import permuted


@given(st.integers(1, 300), st.integers(0, 2**64 - 1))
def test_the_shard_order_is_a_permutation(size, key):
    assert sorted(permuted(index, size, key) for index in range(size)) == list(range(size))
