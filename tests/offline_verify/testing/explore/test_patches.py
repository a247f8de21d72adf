import numpy as np

from lapproof.offline_verify.testing.explore.patches import PatchPool, UniversalPatch, needs_patch_seed


def patch(origin):
    return UniversalPatch(origin, (4, 4, 3), (slice(1), slice(1)), np.zeros((1, 1, 3), np.uint8))


def test_a_patch_replaces_its_own_rectangle_and_nothing_else():
    random = np.random.default_rng(0)
    seed, other = random.integers(0, 100, (2, 12, 16, 3), dtype=np.uint8)
    changed = seed.copy()
    changed[3:7, 5:11] += 100
    untouched, wanted = other.copy(), other.copy()
    wanted[3:7, 5:11] = changed[3:7, 5:11]
    assert np.array_equal(UniversalPatch.cut(0, seed, changed).applied_to(other), wanted)
    assert np.array_equal(other, untouched)


def test_the_pool_offers_each_patch_first_sometimes_and_then_the_best():
    pool = PatchPool()
    for batch, origin in [(0, 7), (1, 8), (1, 8), (1, 8), (2, 9), (2, 9), (3, 7), (3, 7), (3, 7), (3, 6)]:
        pool.add(batch, patch(origin))
    orders = {tuple(each.origin for each in pool.draw(3, np.random.default_rng(k))) for k in range(30)}
    assert orders == {
        (8, 9, 7),
        (9, 8, 7),
        (7, 8, 9),
    }  # batch 3 may or may not have ended, so it is not heard
    assert pool.draw(0, np.random.default_rng(0)) == []


def test_patch_seeds_get_rarer_unless_there_is_nothing_to_copy():
    assert [batch for batch in range(30) if needs_patch_seed(batch, [patch(0)])] == [0, 1, 4, 9, 16, 25]
    assert all(needs_patch_seed(batch, []) for batch in range(30))
