"""Which parameters DistributedDataParallel averages, and which of those are tables.

A table's rows of zeros count as not looked up. Ranks may use different tables, so all must agree on
what a table is without seeing a lookup: they go by the model's structure.
"""

import sys
import weakref
from collections.abc import Iterator

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from bagjit._pytorch._instances import instances_of
from bagjit._pytorch._torch_private import is_distributed, running_data_parallel

_wrappers = weakref.WeakSet[DistributedDataParallel]()
_unexplained_references = 0  # to the wrappers' classes, at the last search


def _find_wrappers() -> None:
    """Finds those under which this rank has looked nothing up. PyTorch keeps no list of them.

    The search reads every object. Each instance refers to its class, so it is repeated only when
    the classes have gained or lost a reference that no known wrapper explains.
    """
    global _unexplained_references
    classes = [DistributedDataParallel]
    for cls in classes:
        classes += cls.__subclasses__()
    references = sum(map(sys.getrefcount, classes))
    if references - len(_wrappers) != _unexplained_references:
        _wrappers.update(instances_of(DistributedDataParallel))
        _unexplained_references = references - len(_wrappers)


def has_wrappers() -> bool:
    return bool(_wrappers)


def is_being_averaged(table: Tensor) -> bool:
    """Whether the wrapper whose forward is under way exchanges this table's gradient."""
    wrapper = running_data_parallel()
    if wrapper is None:
        return False
    _wrappers.add(wrapper)
    return id(table) in _averaged(wrapper)


def agreed_tables() -> dict[int, bool]:
    """Whether an averaged parameter is a table, by id. Left out if every rank's lookups tell."""
    if is_distributed():
        _find_wrappers()
    agreed: dict[int, bool] = {}
    for wrapper in _wrappers or ():
        if not hasattr(wrapper, "reducer"):  # its constructor failed
            continue
        averaged = _averaged(wrapper)
        ranks_may_differ = wrapper.find_unused_parameters or wrapper.static_graph
        if ranks_may_differ:
            agreed = dict.fromkeys(averaged, False) | agreed
        tables = map(id, _tables(wrapper.module, ranks_may_differ, inside_ours=False))
        agreed |= dict.fromkeys(averaged.intersection(tables), True)
    return agreed


def _averaged(wrapper: DistributedDataParallel) -> set[int]:
    ignored = wrapper.parameters_to_ignore
    return {id(p) for name, p in wrapper.module.named_parameters() if name not in ignored}


def _tables(module: nn.Module, bare_too: bool, inside_ours: bool) -> Iterator[Tensor]:
    """`bare_too` adds the matrices that no layer owns, which `bagjit.functional` may look up."""
    homes = [cls.__module__ for cls in type(module).__mro__ if cls is not nn.Module]
    inside_ours = inside_ours or any(home.startswith("bagjit.") for home in homes)
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        owns_tables = inside_ours
    else:
        is_layer = any(home.startswith("torch.") for home in homes)
        is_container = isinstance(module, nn.ParameterList | nn.ParameterDict)
        owns_tables = bare_too and (is_container or not is_layer)
    if owns_tables:
        yield from (p for p in module.parameters(recurse=False) if p.ndim == 2)
    for child in module.children():
        yield from _tables(child, bare_too, inside_ours)
