"""Seeded sequences of every change to a dynamic table, beside a dictionary from ids to vectors.

The dictionary has no rows to confuse.
test/ops/id_changes_test.cpp checks which row each id gets.
"""

import copy
import functools
import random
from dataclasses import dataclass

import pytest
import torch
from support import assert_same

import bagjit
from bagjit.nn import DynamicEmbedding

WIDTH, IDS, SCATTER = 3, 24, 0x0123_4567_89AB_CDEF
ADAGRAD = {"lr": 0.1, "eps": 1e-10, "initial_accumulator_value": 0.5}
OPTIMIZERS = {
    "ours": functools.partial(bagjit.optim.Adagrad, **ADAGRAD),
    "dense": functools.partial(torch.optim.Adagrad, **ADAGRAD),
    "sparse": functools.partial(torch.optim.Adagrad, **ADAGRAD),
}


@functools.cache
def start_of(id):
    return DynamicEmbedding(1, WIDTH, seed=7)(torch.tensor(id)).detach()


@dataclass(eq=False)
class Entry:
    values: torch.Tensor
    last_step: int
    count: int
    sums: torch.Tensor | float = ADAGRAD["initial_accumulator_value"]
    gradient: torch.Tensor | float = 0.0


class Dictionary:
    """Among ids of equal rank the table's choice stands, since that goes by their rows."""

    def __init__(self, settings):
        self.settings, self.entries, self.seen, self.step = settings, {}, {}, 1

    def rank(self, id):
        entry, by_count = self.entries[id], self.settings["eviction"] == "frequency"
        return entry.last_step == self.step, entry.count * by_count, entry.last_step

    def evict(self, ids, count):
        assert len(ids) == max(count, 0)
        lowest = sorted(map(self.rank, self.entries))[: len(ids)]
        assert sorted(map(self.rank, ids)) == lowest
        for id in ids:
            del self.entries[id]

    def has_room(self, ids):
        in_step = {id for id, entry in self.entries.items() if entry.last_step == self.step}
        return len(in_step | set(ids)) <= self.settings["capacity"]

    def admit(self, ids, after, evicted):
        for id in ids:
            if id not in self.entries:
                self.seen[id] = self.seen.get(id, 0) + 1
                if self.seen[id] >= after:
                    del self.seen[id]
                    self.entries[id] = Entry(start_of(id), 0, 0)
        for id in filter(self.entries.__contains__, ids):
            self.entries[id].last_step = self.step
            self.entries[id].count += 1
        self.evict(evicted, len(self.entries) - self.settings["capacity"])

    def update(self):
        """Returns the ids that expire."""
        for entry in self.entries.values():
            entry.sums = entry.sums + entry.gradient**2
            entry.values = entry.values - ADAGRAD["lr"] * entry.gradient / entry.sums**0.5
        if any(entry.last_step == self.step for entry in self.entries.values()):
            for entry in self.entries.values():
                entry.count //= 1 if self.step % self.settings["half_life"] else 2
            self.step += 1
        oldest = self.step - (self.settings["expire_after"] or self.step)
        expired = {id for id, entry in self.entries.items() if entry.last_step < oldest}
        for id in expired:
            del self.entries[id]
        return expired

    def take(self, settings, evicted):
        self.settings = settings
        self.seen = self.seen if settings["admit_after"] > 1 else {}
        self.evict(evicted, len(self.entries) - settings["capacity"])


class Run:
    """Each public method is an event."""

    def __init__(self, seed, kind, folder):
        self._random, self._kind, self._folder = random.Random(seed), kind, folder
        self._combines = seed % 2 == 1
        self.model = Dictionary(self._settings())
        self._build(self.model.settings)
        self._served = torch.nn.ModuleDict({"table": self.table})
        self._exporter, self._deltas = bagjit.serving.Exporter(self._served), []
        self._exporter.save(folder / "base")

    def _settings(self):
        pick = self._random.choice
        after = pick([1, 1, 2])
        return {
            "capacity": self._random.randint(5, 12),
            "admit_after": after,
            "admission_counters": pick([2048, 4096]) if after > 1 else None,
            "eviction": pick(["recency", "frequency"]),
            "half_life": pick([2, 50]),
            "expire_after": pick([None, 3, 6]),
        }

    def _build(self, settings):
        sparse = self._kind == "sparse"
        self.table = DynamicEmbedding(embedding_dim=WIDTH, sparse=sparse, seed=7, **settings)
        self._optimizer = OPTIMIZERS[self._kind](self.table.parameters())
        if self._combines:
            others = torch.optim.AdamW([torch.nn.Parameter(torch.ones(1))])
            self._optimizer = bagjit.optim.Combined(self._optimizer, others)
        self._losses, self._is_in_step, self._unreported = [], False, []

    def _ids(self):
        count = self._random.randint(1, 3)
        return [
            self._random.randint(1, self._random.randint(1, IDS)) * SCATTER for _ in range(count)
        ]

    def _lost(self):
        lost = list(self.model.entries.keys() - set(self.table.id_map.ids().tolist()))
        self._unreported += lost
        return lost

    def _expected(self, ids):
        entries = map(self.model.entries.get, ids)
        return torch.stack([entry.values if entry else torch.zeros(WIDTH) for entry in entries])

    def look_up(self):
        if not self.model.has_room(ids := self._ids()):
            return
        output = self.table(torch.tensor(ids))
        self.model.admit(ids, self.model.settings["admit_after"], self._lost())
        torch.testing.assert_close(output.detach(), self._expected(ids))
        factors = torch.tensor([[self._random.uniform(0.5, 2) for _ in range(WIDTH)] for _ in ids])
        entries = list(map(self.model.entries.get, ids))
        self._losses.append(((output * factors).sum(), entries, factors))
        self._is_in_step = True

    def backward(self):
        if self._losses:
            loss, entries, factors = self._losses.pop(self._random.randrange(len(self._losses)))
            loss.backward()
            for entry, factor in zip(entries, factors, strict=True):
                if entry:
                    entry.gradient = entry.gradient + factor

    def step(self):
        if not self._is_in_step:
            return
        self._optimizer.step()
        self._unreported += self.model.update()
        assert sorted(self.table.id_map.evicted().tolist()) == sorted(self._unreported)
        self._is_in_step, self._unreported = False, []
        if self._random.random() < 0.8:
            self._clear_gradients()

    def _clear_gradients(self):
        self._optimizer.zero_grad(set_to_none=self._random.random() < 0.5)
        for entry in self.model.entries.values():
            entry.gradient = 0.0

    def assign(self):
        if not self.model.has_room(ids := self._ids()):
            return
        vectors, model = torch.randn(len(ids), WIDTH), self.model
        in_step = {id for id in ids if id in model.entries and model.rank(id)[0]}
        self.table.assign(torch.tensor(ids), vectors)
        model.admit(ids, 1, self._lost())
        for id, vector in zip(ids, vectors, strict=True):
            last_step = model.step - (id not in in_step)
            model.entries[id] = Entry(vector, last_step, model.entries[id].count)

    def remove(self):
        self.table.remove(torch.tensor(ids := self._ids()))
        for id in ids:
            self.model.entries.pop(id, None)
            self.model.seen.pop(id, None)

    def resize(self):
        while self._losses:
            self.backward()
        capacity = self._random.randint(4, 14)
        self.table.resize(capacity)
        self.model.take(self.model.settings | {"capacity": capacity}, self._lost())

    def resume_with_other_settings(self):
        self.step()
        self._clear_gradients()
        saved = copy.deepcopy((self.table.state_dict(), self._optimizer.state_dict()))
        self._build(settings := self._settings())
        self.table.load_state_dict(saved[0])
        self._optimizer.load_state_dict(saved[1])
        self.model.take(settings, self._lost())
        self._served["table"] = self.table

    def export(self):
        self._deltas.append(self._folder / f"delta{len(self._deltas)}")
        self._exporter.save_delta(self._deltas[-1])
        served = bagjit.serving.load(self._folder / "base", self._deltas).tables[0]
        assert_same(served.id_map.ids(), self.table.id_map.ids())
        ids = [number * SCATTER for number in range(IDS + 1)]
        torch.testing.assert_close(served(torch.tensor(ids)), self._expected(ids))

    def compare(self):
        ids, last_steps, counts, step = self.table.id_map.usage()
        ids, entries = ids.tolist(), self.model.entries
        own = dict(zip(ids, zip(last_steps.tolist(), counts.tolist(), strict=True), strict=True))
        assert own == {id: (entry.last_step, entry.count) for id, entry in entries.items()}
        assert (step, len(self.table.weight)) == (self.model.step, self.model.settings["capacity"])
        assert not self.table.weight[len(ids) :].any()
        if ids:
            torch.testing.assert_close(self.table.weight[: len(ids)], self._expected(ids))


EVENTS = {
    Run.look_up: 10,
    Run.backward: 10,
    Run.step: 7,
    Run.assign: 2,
    Run.remove: 2,
    Run.resize: 1,
    Run.resume_with_other_settings: 0.7,
    Run.export: 0.5,
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12))]
)
def test_any_order_of_changes_follows_a_dictionary(seed, kind, tmp_path):
    run = Run(seed, kind, tmp_path)
    for event in random.Random(seed).choices(list(EVENTS), list(EVENTS.values()), k=300):
        event(run)
        run.compare()
    assert run.table.id_map.counts().evictions > 10
