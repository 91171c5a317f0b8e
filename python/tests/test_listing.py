"""`KeyListing`, with which the LMCache adapter follows a store's keys."""

import random
import shutil
import threading

import tutti_storage as tutti
from helpers import on_backends, other_process, wait_until
from tutti_storage._native import KeyListing


class Follower:
    def __init__(self, store):
        self.listing, self.present, self.removed = KeyListing(store), set(), []

    def step(self):
        added, removed, is_last = self.listing.next_page()
        assert len(added) + len(removed) <= 1024
        assert self.present.isdisjoint(added)
        self.present.update(added)
        assert self.present.issuperset(removed)
        self.present.difference_update(removed)
        self.removed += removed
        return added, is_last

    def catch_up(self):
        """Returns the keys that were added."""
        all_added, is_last = [], False
        while not is_last:
            added, is_last = self.step()
            all_added += added
        return all_added


def stored(store, keys):
    pairs = zip(keys, store.part_sizes(keys), strict=True)
    return {(key, sum(sizes)) for key, sizes in pairs if sizes}


def test_a_reopened_store_lists_one_namespace_oldest_first_and_then_only_changes(tmp_path):
    keys = [b"key %d" % number for number in range(3000)]
    for namespace, ours in ("a", keys), ("b", [b"other"]):
        with tutti.Store(tmp_path, "64MiB", namespace=namespace) as store:
            assert all(store.put(ours, [bytes(100)] * len(ours)))
    with tutti.Store(tmp_path, namespace="a") as store:
        follower = Follower(store)
        assert follower.catch_up() == [(key, 100) for key in keys]
        assert follower.catch_up() == []
        store.put([b"new", keys[0], keys[1]], [bytes(1), bytes(100), [bytes(3), bytes(4)]])
        store.delete([keys[2]])
        assert follower.catch_up() == [(b"new", 1), (keys[1], 7)]
        assert sorted(follower.removed) == [(keys[1], 100), (keys[2], 100)]
        assert store.statistics()["hits"] == 0


@on_backends("list")
def test_it_ends_exact_after_racing_with_puts_deletes_evictions_and_rescues(location):
    keys, choices = [b"%d" % number for number in range(1500)], random.Random(0)
    with tutti.Store(location, "16MiB") as store:

        def change():
            for _ in range(60):
                some = choices.sample(keys, 40)
                store.put(some, [bytes(choices.choice([20_000, 32_768])) for _ in some])
                store.get(
                    some[:5], [bytearray(sum(it or [1])) for it in store.part_sizes(some[:5])]
                )
                store.delete(choices.sample(keys, 5))

        follower, changer = Follower(store), threading.Thread(target=change)
        changer.start()
        while changer.is_alive():
            follower.step()
        follower.catch_up()
        follower.catch_up()
        assert follower.present == stored(store, keys)
        assert min(store.statistics()[name] for name in ("evictions", "rescues", "deletes")) > 0


def test_listing_saves_no_value_from_eviction_and_a_rescue_is_no_removal(tmp_path):
    with tutti.Store(tmp_path, "8MiB") as store:
        follower, value = Follower(store), bytearray(65536)
        store.put([b"hit", b"listed"], [value] * 2)
        for number in range(200):
            follower.catch_up()
            assert store.get([b"hit"], [value]) == store.put([b"%d" % number], [value]) == [True]
        assert (b"listed", 65536) in follower.removed
        assert (b"hit", 65536) not in follower.removed


def test_a_new_owner_changes_nothing(tmp_path):
    with other_process(tmp_path) as owner, tutti.Store(tmp_path, "64MiB") as store:
        store.put([b"a", b"b"], [b"1", b"22"])
        follower = Follower(store)
        assert follower.catch_up() == [(b"a", 1), (b"b", 2)]
        owner.kill()
        owner.wait()
        store.delete([b"a"])
        assert (follower.catch_up(), follower.removed) == ([], [(b"a", 1)])


def test_keys_that_expire_or_are_lost_with_a_drive_are_removed(tmp_path):
    keys = [b"%d" % number for number in range(64)]
    with tutti.Store([tmp_path / "a", tmp_path / "b"], "64MiB") as store:
        store.put(keys, [bytes(65536)] * 64)
        follower = Follower(store)
        assert len(follower.catch_up()) == 64
        shutil.rmtree(tmp_path / "a")
        wait_until(lambda: follower.catch_up() or follower.removed)
        assert set() < follower.present == stored(store, keys)
    with tutti.Store(tmp_path / "c", "64MiB", ttl=1) as store:
        follower = Follower(store)
        wait_until(lambda: store.put([b"brief"], [b"1"]) and follower.catch_up())
        wait_until(lambda: follower.catch_up() or follower.removed)
        assert follower.removed == [(b"brief", 1)]
