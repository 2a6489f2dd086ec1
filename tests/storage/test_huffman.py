import heapq
from contextlib import suppress
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from compresslib._lib import coding
from compresslib.storage import huffman


def optimal_bits(counts):
    heap, total = [int(count) for count in counts if count], 0
    heapq.heapify(heap)
    while len(heap) > 1:
        merged = heapq.heappop(heap) + heapq.heappop(heap)
        total += merged
        heapq.heappush(heap, merged)
    return total


def draw(count, bits, skew, seed=0):
    """Indices whose frequencies follow a power law, in no order."""
    generator = np.random.default_rng(seed)
    odds = generator.permutation(np.arange(1, 1 + (1 << bits)) ** -float(skew))
    return torch.from_numpy(generator.choice(1 << bits, count, p=odds / odds.sum()))


@st.composite
def cases(sample, most=3000):
    bits = sample(st.integers(1, 15))
    group, count = sample(st.integers(1, 15 // bits)), sample(st.integers(0, most))
    skew, seed = sample(st.sampled_from([0, 1, 2, 50])), sample(st.integers(0, 99))
    return draw(count, bits, skew, seed), bits, group


@settings(max_examples=150)
@given(cases())
def test_round_trip(case):
    indices, bits, group = case
    data = huffman.encode(indices, bits, group)
    assert torch.equal(huffman.decode(data, len(indices), bits, group).long(), indices)


@given(cases())
def test_the_size_is_known_without_encoding(case):
    indices, bits, _ = case
    packing, packed = huffman.smallest_packing(indices, bits), (len(indices) * bits + 7) // 8
    if packing.group:
        assert packing.bytes == len(huffman.encode(indices, bits, packing.group)) < packed
    else:
        assert packing.bytes == packed


@pytest.mark.parametrize(
    ("bits", "skew"), [(2, 1), (4, 0), (4, 3), (8, 0.5), (8, 2), (11, 1.5), (15, 0.3), (15, 2)]
)
def test_within_one_percent_of_optimal(bits, skew):
    indices = draw(1_000_000, bits, skew)
    data = huffman.encode(indices, bits, 1)
    assert 8 * len(data) <= 1.01 * optimal_bits(indices.bincount())
    assert torch.equal(huffman.decode(data, len(indices), bits, 1).long(), indices)


@pytest.mark.parametrize("skew", [1.2, 1.4, 1.6])
def test_in_order_of_use_the_largest_table_costs_next_to_nothing(skew):
    indices = draw(1_000_000, 15, skew)
    ordered = huffman.order_of_use(indices, 1 << 15).argsort()[indices]
    assert 8 * len(huffman.encode(ordered, 15, 1)) <= 1.001 * optimal_bits(indices.bincount())


def test_groups_take_mostly_zero_codes_below_a_bit_each():
    indices = draw(100_000, 4, 0) * (torch.rand(100_000) < 0.05)
    assert 8 * huffman.smallest_packing(indices, 4).bytes < 0.7 * len(indices)


@given(st.lists(st.integers(1, 1000), min_size=2, max_size=6), st.integers(3, 4))
def test_lengths_are_the_best_within_their_limit(counts, limit):
    every = np.array(list(product(range(1, limit + 1), repeat=len(counts))))
    best = (every[(0.5**every).sum(1) <= 1] @ counts).min()
    lengths = coding.code_lengths(np.array(counts, np.uint64), limit)
    assert (lengths.max() <= limit, (0.5**lengths).sum(), lengths @ counts) == (True, 1, best)


def test_codes_of_the_greatest_length_in_a_row():
    lengths = coding.code_lengths(2 ** np.arange(32, dtype=np.uint64))
    assert lengths.max() == coding.LONGEST_CODE
    values = np.append(np.zeros(500), np.arange(500) % 32).astype(np.uint16)
    stream = coding.encode(values, 5, 1, lengths)
    assert np.array_equal(coding.decode(stream, 5, 1, lengths, len(values)), values)


@settings(max_examples=150)
@given(cases(300), st.integers(0, 1 << 20), st.integers(-2, 2), st.integers(-2, 2))
def test_damage_is_refused_or_is_another_valid_stream(case, place, more_bytes, more_values):
    indices, bits, group = case
    values = indices.numpy().astype(np.uint16)
    lengths = coding.code_lengths(coding.count_symbols(values, bits, group))
    stream = coding.encode(values, bits, group, lengths)
    stream[place // 8 % len(stream)] ^= 1 << place % 8
    stream = np.resize(stream, len(stream) + more_bytes)
    with suppress(ValueError):
        values = coding.decode(stream, bits, group, lengths, max(0, len(values) + more_values))
        assert np.array_equal(coding.encode(values, bits, group, lengths), stream)


@pytest.mark.parametrize(
    ("lengths", "count", "message"),
    [
        ([1, 1, 1, 0], 4, "not a complete prefix code"),
        ([1, 2, 0, 0], 4, "not a complete prefix code"),
        ([1, 1, 25, 0], 4, "too long"),
        ([1, 1], 4, "wrong size"),
        ([1, 1, 0, 0], 5, "does not end"),
        ([1, 1, 0, 0], 1 << 50, "too short"),
    ],
)
def test_bad_tables_and_counts(lengths, count, message):
    stream = coding.encode(np.ones(4, np.uint16), 2, 1, np.array([1, 1, 0, 0], np.uint8))
    with pytest.raises(ValueError, match=message):
        coding.decode(stream, 2, 1, np.array(lengths, np.uint8), count)


def test_an_index_beyond_its_bits_is_refused():
    with pytest.raises(ValueError, match="more bits"):
        huffman.encode(torch.tensor([1, 4]), 2, 1)
