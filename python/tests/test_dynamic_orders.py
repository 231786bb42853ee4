"""Drives a dynamic table through random orders of events, beside a dictionary of ids to rows."""

import copy
import functools
import random
from dataclasses import dataclass, field

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import bagjit
from bagjit.nn import DynamicEmbedding

CAPACITY, WIDTH, IDS, RATE, FIRST_SUM = 6, 3, 14, 0.1, 0.5
ZEROS = torch.zeros(WIDTH)


@functools.cache
def start_of(id):
    return DynamicEmbedding(1, WIDTH, seed=7)(torch.tensor(id)).detach()


@dataclass(eq=False)
class Tenant:
    """An id's stay in one row. A gradient belongs to the stay that it was computed for."""

    row: int
    values: torch.Tensor
    last_step: int = 0
    sums: torch.Tensor = field(default_factory=lambda: ZEROS + FIRST_SUM)
    gradient: torch.Tensor = ZEROS


@dataclass
class Dictionary:
    admit_after: int
    tenants: dict = field(default_factory=dict)
    sightings: dict = field(default_factory=dict)
    step: int = 1

    def in_step(self):
        return {id for id, tenant in self.tenants.items() if tenant.last_step == self.step}

    def end_step(self):
        self.step += bool(self.in_step())

    def make_room(self, ids, waiting):
        """False if the step cannot hold the ids, beside those that a gradient needs."""
        if len(self.in_step() | set(ids)) <= CAPACITY:
            return True
        tenants = {id: self.tenants[id] for id in self.in_step()}
        needed = {id for id, own in tenants.items() if own in waiting or own.gradient.any()}
        if len(needed | set(ids)) > CAPACITY:
            return False
        for id in tenants.keys() - needed:
            tenants[id].last_step -= 1
        return True

    def admit(self, ids, trains):
        for id in set(ids) & self.tenants.keys() if trains else ():
            self.tenants[id].last_step = self.step
        for id in ids:
            row = len(self.tenants)
            if id in self.tenants or (row == CAPACITY and not trains):
                continue
            self.sightings[id] = self.sightings.get(id, 0) + 1
            if self.sightings[id] < self.admit_after:
                continue
            del self.sightings[id]
            if row == CAPACITY:
                ages = {old: (own.last_step, own.row) for old, own in self.tenants.items()}
                row = self.tenants.pop(min(ages, key=ages.get)).row
            self.tenants[id] = Tenant(row, start_of(id), self.step if trains else 0)

    def update(self):
        for tenant in self.tenants.values():
            tenant.sums = tenant.sums + tenant.gradient**2
            tenant.values = tenant.values - RATE * tenant.gradient / tenant.sums.sqrt()
        self.end_step()

    def load(self, saved):
        """An id that has the same row afterwards keeps the gradients that are on their way."""
        before = self.tenants
        vars(self).update(vars(copy.deepcopy(saved)))
        for id, tenant in self.tenants.items():
            tenant.gradient = ZEROS
            if (kept := before.get(id)) and kept.row == tenant.row:
                vars(kept).update(vars(tenant) | {"gradient": kept.gradient})
                self.tenants[id] = kept


class Run:
    """Each public method is an event."""

    def __init__(self, seed, cls, sparse):
        self._random = random.Random(seed)
        admit_after = 1 + seed % 2
        counters = {"admission_counters": 4096} if admit_after > 1 else {}
        self._table = DynamicEmbedding(
            CAPACITY, WIDTH, sparse=sparse, seed=7, admit_after=admit_after, **counters
        )
        self._optimizer = cls(
            self._table.parameters(), RATE, eps=1e-10, initial_accumulator_value=FIRST_SUM
        )
        self._model = Dictionary(admit_after)
        self._losses = []  # each with the tenants that it read, and their gradients
        self._is_in_step = False
        self.save()

    def _ids(self):
        return self._random.choices(range(-2, IDS - 2), k=self._random.randint(1, 3))

    def _read(self, ids, output):
        tenants = [self._model.tenants.get(id) for id in ids]
        expected = torch.stack([tenant.values if tenant else ZEROS for tenant in tenants])
        torch.testing.assert_close(output.detach(), expected)
        return tenants

    def _train_on(self, look_up):
        ids = self._ids()
        waiting = [tenant for _, tenants, _ in self._losses for tenant in tenants]
        if not self._model.make_room(ids, waiting):
            with pytest.raises(RuntimeError, match="distinct ids"):
                look_up(torch.tensor(ids))
            return
        output = look_up(torch.tensor(ids))
        self._model.admit(ids, trains=True)
        self._is_in_step = True
        factors = torch.tensor([[self._random.uniform(0.5, 2) for _ in ZEROS] for _ in ids])
        self._losses.append(((output * factors).sum(), self._read(ids, output), factors))

    def look_up(self):
        self._train_on(self._table)

    def look_up_in_a_checkpoint(self):
        one, reentrant = torch.ones((), requires_grad=True), self._random.random() < 0.5
        self._train_on(
            lambda ids: checkpoint(lambda x: self._table(ids) * x, one, use_reentrant=reentrant)
        )

    def look_up_without_gradients(self):
        ids = self._ids()
        with self._random.choice([torch.no_grad, torch.inference_mode])():
            output = self._table(torch.tensor(ids))
        self._model.admit(ids, trains=False)
        self._read(ids, output)

    def backward(self):
        if self._losses:
            loss, tenants, factors = self._losses.pop(self._random.randrange(len(self._losses)))
            loss.backward()
            for tenant, factor in zip(tenants, factors, strict=True):
                if tenant:
                    tenant.gradient = tenant.gradient + factor

    def clear_gradients(self):
        self._optimizer.zero_grad(set_to_none=self._random.random() < 0.5)
        for tenant in self._model.tenants.values():
            tenant.gradient = ZEROS

    def step(self):
        if self._is_in_step:
            self._optimizer.step()
            self._model.update()
            self._is_in_step = False

    def step_and_clear(self):
        self.step()
        self.clear_gradients()

    def clamp(self):
        with torch.no_grad():
            self._table.weight.clamp_(-1.5, 1.5)
        for tenant in self._model.tenants.values():
            tenant.values = tenant.values.clamp(-1.5, 1.5)
        if self._is_in_step:
            self._model.end_step()
            self._is_in_step = False

    def save(self):
        state = self._table.state_dict()
        self._alias = state
        self._saved = copy.deepcopy((state, self._optimizer.state_dict(), self._model))

    def load(self):
        state, optimizer_state, model = copy.deepcopy(self._saved)

        def in_place():
            for key, tensor in self._table.state_dict().items():
                tensor.copy_(state[key])

        loads = [
            self._random.choice([in_place, lambda: self._table.load_state_dict(state)]),
            lambda: self._optimizer.load_state_dict(optimizer_state),
        ]
        for load in self._random.sample(loads, 2):
            load()
        self._model.load(model)
        self._is_in_step = False

    def copy_through_an_earlier_state_dict(self):
        other = copy.deepcopy(self._table)
        other.reset_parameters()
        other.load_state_dict(self._alias)
        self.compare(other)

    def compare(self, table=None):
        table, tenants = table or self._table, self._model.tenants
        ids = sorted(tenants, key=lambda id: tenants[id].row)
        assert table.id_map.ids().tolist() == ids
        if ids:
            self._read(ids, table.weight[: len(ids)])


EVENTS = {
    Run.look_up: 8,
    Run.look_up_in_a_checkpoint: 4,
    Run.look_up_without_gradients: 2,
    Run.backward: 11,
    Run.step_and_clear: 5,
    Run.step: 1,
    Run.clear_gradients: 1,
    Run.clamp: 1,
    Run.save: 1,
    Run.load: 1,
    Run.copy_through_an_earlier_state_dict: 0.5,
}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    ("cls", "sparse"),
    [(torch.optim.Adagrad, False), (torch.optim.Adagrad, True), (bagjit.optim.Adagrad, False)],
)
def test_any_order_of_events_keeps_each_id_to_its_own_row(seed, cls, sparse):
    run = Run(seed, cls, sparse)
    for event in random.Random(seed).choices(list(EVENTS), list(EVENTS.values()), k=250):
        event(run)
        run.compare()
    assert run._table.id_map.counts().evictions > 0
