"""A table's `id_map` in its `state_dict`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bagjit._ids._first_values import follow_moves, is_blank, learn_start
from bagjit._ids._lock import changing, require_no_change_under_way
from bagjit._ids._maps import IdMap, keys_of
from bagjit._ids._state import LiveState, adopted, own_copy
from bagjit._ids._strays import require_no_strays_in_original
from bagjit._ids._torchrec_tools import refuse_rebuilding


class SavesKeys(torch.nn.Module):
    """A table whose `state_dict` holds its `id_map`, if it has one."""

    __jit_unused_properties__ = ("id_seed",)
    weight: Any
    _loads_any_capacity = False

    @property
    def id_seed(self) -> int:
        """torch.distributed.checkpoint expects an attribute for each key of a state."""
        keys = keys_of(self)
        if keys is None:
            raise AttributeError("id_seed")
        return keys._current_seed()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if keys := keys_of(self):
            refuse_rebuilding(prefix)
        if isinstance(keys, IdMap):
            require_no_change_under_way()
            require_no_strays_in_original(self)
            _save(keys, destination, prefix, self.weight)

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        metadata, _, missing, _, errors = rest
        keys, earlier_errors = keys_of(self), len(errors)
        assigns = metadata.get("assign_to_params_buffers", False)
        load = None
        if isinstance(keys, IdMap):
            load = _read_saved(keys, state, prefix, missing, assigns, self._loads_any_capacity)
        elif keys and prefix + "id_map" in state:
            raise RuntimeError(f"the state has {prefix}id_map, but the table has hashed=True")
        super()._load_from_state_dict(state, prefix, *rest)
        if load and len(errors) == earlier_errors:
            with changing:
                load(self.weight)


def _save(keys: IdMap, destination: dict[str, Any], prefix: str, weight: Tensor) -> None:
    with changing:
        state = keys._tracker.settle(weight)
        if keys._tracker.was_blank and weight.requires_grad and weight.is_cpu:
            learn_start(weight, state, was_blank=True)
        keys._tracker.fit_loaded_optimizers(weight)  # they may be saved next
        keys._current_seed()
        destination[prefix + "id_map"] = state.saved().detach()
        destination[prefix + "id_seed"] = keys._seed_tensor.detach()
        if keys._has_default_row:
            destination[prefix + "default_row"] = torch.tensor(keys.capacity - 1, device="cpu")


def _read_saved(
    keys: IdMap,
    state: dict[str, Any],
    prefix: str,
    missing: list[str],
    assigns: bool,
    resizes: bool,
) -> Callable[[Tensor], None]:
    """Takes the map's entries out of the state and checks them. Returns what then loads them."""
    tracker, entries = keys._tracker, (prefix + "id_map", prefix + "id_seed")
    missing += [key for key in entries if key not in state]
    saved, seed = (state.pop(key, None) for key in entries)
    # Pruning and parametrizations store the weight under other names.
    names = f"{prefix}weight", f"{prefix}parametrizations.weight."
    if (saved is None) == any(key.startswith(names) for key in state):
        raise RuntimeError(
            f"the state has only one of {prefix}weight and {entries[0]}: a dynamic table loads "
            "both or neither, since the rows would belong to other ids"
        )
    default_row = int(state.pop(prefix + "default_row", -1))
    if saved is not None and default_row != (keys.capacity - 1 if keys._has_default_row else -1):
        raise RuntimeError(
            f"the state and the module differ in {prefix}default_row, which unknown ids read in "
            "place of zeros: load the model file instead"
        )
    seed = None if seed is None else int(seed)
    own = tracker.state.tensor
    checked = moves = None
    if type(saved) is Tensor and saved.is_cpu and saved.is_set_to(own):
        tracker.current()  # a loader may have filled it
    elif saved is not None:
        theirs = LiveState(adopted(saved) if assigns else own_copy(saved))
        checked, moves = tracker.fitted(theirs)
        if moves is not None:
            rows = state.get(names[0]) if resizes else None
            if not isinstance(rows, Tensor) or rows.shape[:1] != (theirs.capacity,):
                raise RuntimeError(
                    f"{entries[0]} was saved with capacity={theirs.capacity}, but the module has "
                    f"capacity={keys.capacity}. A quantized or parametrized table loads no other, "
                    "and a float one needs as many saved rows"
                )
            own_seed = keys._current_seed() if seed is None or keys._has_given_seed else seed
            state[names[0]] = follow_moves(rows.cpu(), moves, theirs, own_seed)

    def load(weight: Tensor) -> None:
        if checked is not None and assigns:  # the weight is the state's own too
            tracker.take(checked, is_load=True)
        elif checked is not None:
            tracker.overwrite(checked.tensor, is_load=True)
        if moves is not None:
            tracker.training.loaded = moves
            tracker.evicted.add(moves.evicted)
            tracker.follow_steps(weight)
        if seed is not None:
            keys._seed_tensor.fill_(seed)
            keys._current_seed()
        if saved is not None:
            tracker.was_blank = tracker.state.used == 0 and is_blank(weight.detach()[-1:])
            tracker.settle(weight)

    return load
