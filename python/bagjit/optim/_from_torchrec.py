"""Takes over the optimizer state in a TorchRec checkpoint. It needs no TorchRec."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from bagjit import _torchrec
from bagjit._gradients._terms import shard_of
from bagjit._pytorch._torch_private import running_in_backward
from bagjit.optim import _initial_sum, _state
from bagjit.optim._fused import FusedOptimizer
from bagjit.optim._settings import Group

# The ends of the names: sharded, in a fused collection, and in an unsharded optimizer.
_MOMENTS = (
    ("momentum1", "momentum_1", "sum", "exp_avg", "momentum_buffer"),
    ("momentum2", "momentum_2", "exp_avg_sq"),
)
_STEPS = "step", "iter"
# The rules that can go on from a state, where its name says what it is.
_RULES_FOR = {
    "sum": ("adagrad", "rowwise_adagrad"),
    "momentum_buffer": ("sgd", "lars"),
    "max_exp_avg_sq": (),
}


def load_torchrec_state(
    state_dict: Mapping[str, Any],
    model: nn.Module,
    optimizers: Optimizer | Sequence[Optimizer] = (),
) -> None:
    """Copies in the state that a TorchRec optimizer saved, or changes nothing.

    Args:
        state_dict: That of a sharded model's `fused_optimizer`, of a fused collection's, or of an
            unsharded `RowWiseAdagrad`, or of TorchRec's wrappers around them. It holds whole
            tensors, or ShardedTensors of which each rank has the rows that it needs.
        model: It may be sharded. Its parameters are matched by the ends of their names, or by
            position if the state has no names.
        optimizers: Ours, over parameters of `model`. The default is those that are applied in
            backward. Their settings stay, but the loaded sums take the place of
            `initial_accumulator_value`.
    """
    given = [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers)
    for each in given:
        if not isinstance(each, FusedOptimizer):
            raise TypeError(f"optimizers has a {type(each).__name__} that is not from bagjit.optim")
    given = given or [each for p in model.parameters() for each in running_in_backward(p)]
    owners = {
        parameter: (each, group)
        for each in given
        if isinstance(each, FusedOptimizer)
        for group in each.param_groups
        for parameter in group["params"]
    }
    if not owners:
        raise ValueError("optimizers is empty, and the model applies none of ours in backward")

    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    saved = _by_parameter(state_dict, names, list(owners))
    for module in model.modules():
        for table in _torchrec.tables_of(module).values() if _torchrec.class_of(module) else ():
            # A rank has no entry for a table of which it has no rows.
            if len(table.weight) and table.weight in owners and table.weight not in saved:
                raise ValueError(f"the checkpoint has no optimizer state for {names[table.weight]}")
    states = {
        parameter: _converted(*owners[parameter], parameter, entry, names.get(parameter, "a table"))
        for parameter, entry in saved.items()
        if parameter in owners
    }
    initial_sums = []
    for optimizer, group in {id(owner[1]): owner for owner in owners.values()}.values():
        if group.get("initial_accumulator_value"):
            own = group["params"]
            initial, started = _initial_sum.take_over(
                group,
                [states[p] for p in own if p in states],
                {p: (p, optimizer.state.get(p, {})) for p in own if p not in states},
                is_sharded=any(hasattr(shard_of(p), "table_rows") for p in own),
            )
            initial_sums.append((group, initial))
            states |= started
    for group, initial in initial_sums:
        group["initial_accumulator_value"] = initial
    for parameter, state in states.items():
        owners[parameter][0].state[parameter] = state


def _by_parameter(
    state_dict: Mapping[str, Any], names: Mapping[Tensor, str], trained: Sequence[Tensor]
) -> dict[Tensor, Any]:
    """A key is a position in the optimizer, a parameter's name, or the end of one.

    A `CombinedOptimizer` may put names of its own before it.
    """
    # A WarmupOptimizer keeps its place in the schedule as the state of a parameter of its own.
    state = {key: entry for key, entry in state_dict["state"].items() if set(entry) != {"warmup"}}
    if any(isinstance(key, int) for key in state):
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        if len(keys) != len(trained):
            raise ValueError(
                f"the checkpoint lists {len(keys)} parameters by position, and the optimizers "
                f"have {len(trained)}: they must have the same, in the same order"
            )
        return {p: state[key] for key, p in zip(keys, trained, strict=True) if key in state}

    by_name = {name: parameter for parameter, name in names.items()}
    by_end: dict[str, list[Tensor]] = {}
    for name, parameter in by_name.items():
        parts = name.split(".")
        for first in range(1, len(parts)):
            by_end.setdefault(".".join(parts[first:]), []).append(parameter)

    def named_by(key: str) -> list[Tensor]:
        if matches := [by_name[key]] if key in by_name else by_end.get(key):
            return matches
        rest = key.partition(".")[2]  # "weight" alone is too little to go by
        return named_by(rest) if "." in rest or rest in by_name else []

    found: dict[Tensor, Any] = {}
    for key, entry in state.items():
        matches = named_by(key)
        if len(matches) != 1:
            raise ValueError(
                f"the checkpoint has state for {key}, which names {len(matches)} parameters of "
                "the model: must name one. Pass the module that the checkpoint is of"
            )
        if matches[0] in found:
            raise ValueError(
                f"the checkpoint has two states for {names[matches[0]]}, one of them {key}. Pass "
                "the module that the checkpoint is of"
            )
        found[matches[0]] = entry
    return found


def _converted(
    optimizer: FusedOptimizer, group: Group, parameter: Tensor, entry: Mapping[str, Any], name: str
) -> dict[str, Tensor]:
    by_end = {key.rpartition(".")[2]: value for key, value in entry.items() if value is not None}
    moments = [by_end[end] for ends in _MOMENTS for end in ends if end in by_end]
    step = next((by_end[end] for end in _STEPS if end in by_end), None)
    _state.check_trainable(parameter, group)
    rule, cls = optimizer._rule, type(optimizer).__name__
    if rule == "ftrl":
        raise ValueError(f"{name} is trained by {cls}, which no optimizer of TorchRec's matches")
    for end, value in by_end.items():
        if rule not in _RULES_FOR.get(end, (rule,)):
            raise ValueError(f"the state of {name} has {end!r}, which {cls} does not keep")
        if isinstance(value, Tensor):
            _state.require_values(value, f"the saved {end}")
    state = _state.zeros(rule, parameter, ["step", *_state.arrays_of(rule, group, torch.float32)])
    targets = [tensor for key, tensor in state.items() if key != "step"]
    if "momentum_buffer" in by_end:  # SGD counts no steps, and has taken one at least
        step = 1
    if len(moments) != len(targets):
        raise ValueError(
            f"the state of {name} is {list(entry)}, and {cls} keeps {len(targets)} moment(s)"
        )
    if step is None and len(targets) == 2:
        raise ValueError(f"the state of {name} has no 'step', which {cls} needs: add the count")
    if step is not None:
        count = step.local_tensor() if hasattr(step, "local_shards") else step
        state["step"] = _state.new_count(int(count))

    shard = shard_of(parameter)
    for target, moment in zip(targets, moments, strict=True):
        shape = [getattr(shard, "table_rows", len(target)), *target.shape[1:]]
        if list(moment.size()) not in (shape, [*shape, 1]):
            raise ValueError(
                f"the state of {name} has shape {list(moment.size())}: {cls} needs {shape}"
            )
        if not _copy_rows(target, shard.first_row, moment):
            raise ValueError(
                f"the state of {name} is a ShardedTensor, and this rank lacks rows that it needs: "
                "gather it, or read the checkpoint into whole tensors"
            )
    return state


@torch.no_grad()
def _copy_rows(target: Tensor, first_row: int, moment: Any) -> bool:
    """Whether `moment` had all of the target's rows."""
    pieces = [(moment, [0] * len(moment.size()))]
    if hasattr(moment, "local_shards"):
        pieces = [(each.tensor, each.metadata.shard_offsets) for each in moment.local_shards()]
    copied = 0
    for piece, (row, *column) in pieces:
        source = piece[max(0, first_row - row) : max(0, first_row + len(target) - row)]
        part = target[max(0, row - first_row) :][: len(source)]
        if column and target.ndim > 1:
            part = part[:, column[0] :][:, : source.shape[1]]
        copied += part.copy_(source.reshape(part.shape)).numel()
    return copied == target.numel()
