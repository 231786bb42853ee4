"""The names of a collection's tables and features."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

from torch.nn import Module, ModuleList

from bagjit.nn._layouts import ARGUMENTS, Given


class NamedTables(ModuleList):
    """A list of tables whose paths are their names. A position or a name picks one."""

    def __init__(self, tables: Mapping[str, Module]) -> None:
        super().__init__()
        for name, table in tables.items():
            if not isinstance(name, str) or not name or "." in name or hasattr(self, name):
                raise ValueError(
                    f"tables has the key {name!r}: must be a string with no dot, and no "
                    "attribute of a ModuleList"
                )
            self.add_module(name, table)

    def _get_abs_string_index(self, key: int | str) -> str:  # ModuleList's way to each child
        return key if isinstance(key, str) else list(self._modules)[key]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return ModuleList(list(self)[key])
        return super().__getitem__(key)

    def __repr__(self) -> str:
        return Module.__repr__(self)

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("a collection's named tables can be replaced, but not added or removed")

    __delitem__ = append = extend = insert = _refuse  # type: ignore[assignment]


def table_list(tables: Iterable[Module] | Mapping[str, Module]) -> ModuleList:
    if isinstance(tables, NamedTables) or hasattr(tables, "keys"):  # a ModuleDict is no Mapping
        return NamedTables(dict(tables._modules if isinstance(tables, Module) else tables))  # type: ignore[arg-type]
    return ModuleList(tables)


def named_features(
    tables: ModuleList, features: Iterable[int | str] | Mapping[str, int | str] | None
) -> tuple[tuple[int, ...], tuple[str, ...] | None]:
    """Each feature's position in `tables`, and the features' names if they have any."""
    names = list(tables._modules) if isinstance(tables, NamedTables) else []
    if features is None:
        return tuple(range(len(tables))), tuple(names) or None
    own = dict(features) if isinstance(features, Mapping) else dict(enumerate(features))
    if isinstance(features, Mapping) and not all(isinstance(name, str) for name in own):
        raise TypeError(f"features has the keys {list(own)}: must be strings")
    positions = []
    for key, table in own.items():
        if isinstance(table, str) and table not in names:
            raise ValueError(f"features[{key!r}] = {table!r}: must be one of the tables {names}")
        positions.append(names.index(table) if isinstance(table, str) else table)
        if not 0 <= positions[-1] < len(tables):
            raise ValueError(
                f"features[{key!r}] = {table}: must be in [0, {len(tables)}), "
                "the positions of the tables"
            )
    return tuple(positions), tuple(features) if isinstance(features, Mapping) else None


def in_order(names: Sequence[str] | None, given: Given) -> Given:
    """Lists with an entry for each feature, if the call has dictionaries by their names."""
    if not isinstance(indices := given[0], dict):
        return given
    if names is None:
        raise TypeError("indices is a dictionary, but the collection's features have no names")
    lists = [_listed(names, *each) for each in zip(ARGUMENTS, given, strict=True)]
    if missing := [name for name in names if indices.get(name) is None]:
        raise ValueError(f"indices lacks the feature {missing[0]!r}")
    return lists


def _listed(names: Sequence[str], argument: str, given: object) -> list[object] | None:
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise TypeError(f"{argument} is a {type(given).__name__}: must be a dictionary, as indices")
    if unknown := [name for name in given if name not in names]:
        raise ValueError(f"{argument} has the key {unknown[0]!r}: must be one of {list(names)}")
    return [given.get(name) for name in names]
