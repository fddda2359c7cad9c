"""Compaction, on a cache in which each block holds its own id."""

import random

import numpy as np
import pytest

from sample_facts import FLAT, LLAMA_7B
from tgi_server.config.config import Config
from tgi_server.engine.step import NULL_BLOCK, Chunk
from tgi_server.layers.attention.token_layout import TokenLayout, flat_block_table
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.planner import plan_limits
from tgi_server.worker.block_placement import BlockPlacement

GROUP = LLAMA_7B.cache_groups[0]
LIMITS = plan_limits(Config.from_settings(model_id="m", max_batch_total_tokens=100 * 128), LLAMA_7B, FLAT)


class Cache:
    def __init__(self):
        self.contents = np.arange(LIMITS.cache_blocks(GROUP))
        self.placement = BlockPlacement(GROUP, LIMITS, self.copy)
        self.copies, self.fails = 0, lambda: False

    def copy(self, sources, targets):
        assert 0 < len(sources) == len(targets) <= LIMITS.compaction_blocks
        self.copies += 1
        self.contents[targets] = -9
        if self.fails():
            raise MemoryError
        self.contents[targets] = self.contents[sources]

    def decode(self, bucket, tables):
        chunks = [
            Chunk(request_id=0, slot=0, start=128 * len(table) - 1, token_ids=(1,), block_tables=(table,))
            for table in tables
        ]
        return self.placement.place(bucket, TokenLayout.of(chunks), flat_block_table(chunks, 0))


@pytest.mark.parametrize("seed", range(5))
def test_every_step_fits_its_slice_and_no_block_is_lost_even_if_copies_fail(seed):
    chance, cache, failures = random.Random(seed), Cache(), 0
    cache.fails = lambda: chance.random() < 0.05
    for _ in range(200):
        pool = chance.sample(range(100), 100)
        prefix = tuple(pool.pop() for _ in range(chance.randint(0, 2)))
        tables = [
            (*prefix, *(pool.pop() for _ in range(chance.randint(1, 9)))) for _ in range(chance.randint(1, 9))
        ]
        listed = [block for table in tables for block in table]
        blocks = min(len(listed) + chance.randint(0, 9), 100)
        gathered = min(len(listed) - len(set(listed)) + chance.randint(1, 4), blocks)
        try:
            places = cache.decode(Bucket("decode", 9, blocks, blocks - gathered), tables)
        except MemoryError:
            failures += 1
        else:
            assert cache.contents[places].tolist() == listed
            assert len(listed) - len(set(places[places < blocks - gathered])) <= gathered
        assert cache.contents[cache.placement.places].tolist() == list(range(101))
        assert cache.placement.places[NULL_BLOCK] == 100
    assert failures


def test_a_batch_that_stays_moves_its_blocks_once():
    cache, tables, bucket = (
        Cache(),
        [tuple(range(60, 80)), tuple(range(85, 100))],
        Bucket("decode", 2, 40, 36),
    )
    cache.decode(bucket, tables)
    first = cache.copies
    cache.decode(bucket, tables)
    assert 0 < first == cache.copies <= 2 * 35 / LIMITS.compaction_blocks
