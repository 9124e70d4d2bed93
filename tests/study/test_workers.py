import collections
import os
from types import SimpleNamespace

import pytest

from rpe_jax.study.execution import pool
from rpe_jax.study.execution.pool import next_job


@pytest.mark.parametrize(("variants", "compilations"), [(1, 2), (4, 4), (5, 6)])
def test_two_workers_compile_as_little_as_keeps_both_busy(variants, compilations):
    waiting = [SimpleNamespace(group=group, seed=seed) for group in range(variants) for seed in range(4)]
    own, done = [None, None], collections.Counter()
    for turn in range(len(waiting)):
        waiting.remove(job := next_job(waiting, own[turn % 2], [own[1 - turn % 2]]))
        own[turn % 2] = job.group
        done[turn % 2, job.group] += 1
    assert len(done) == compilations


def test_each_gpu_gets_a_worker(monkeypatch):
    monkeypatch.setattr(pool, "find_accelerators", lambda: ("gpu", 2))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,GPU-ab")
    assert [slot.environment["CUDA_VISIBLE_DEVICES"] for slot in pool.local_slots(None, 0)] == ["5", "GPU-ab"]
    assert [slot.environment["CUDA_VISIBLE_DEVICES"] for slot in pool.local_slots(3, 0)] == ["5", "GPU-ab", "5"]


def test_workers_share_no_core_and_fit_the_memory(monkeypatch):
    monkeypatch.setattr(pool, "find_accelerators", lambda: ("cpu", 1))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {2, 3, 6, 7}, raising=False)
    monkeypatch.setattr(pool, "_core_quota", lambda: 8)
    monkeypatch.setattr(pool, "host_memory", lambda: 16 << 30)
    assert [slot.cores for slot in pool.local_slots(None, 0)] == [(2,), (3,), (6,), (7,)]
    assert [slot.cores for slot in pool.local_slots(None, 3 << 30)] == [(2, 6), (3, 7)]
