"""Looks up rows in several tables in one call, with no pooling."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from bagjit._operations._pool import run
from bagjit._plan import ABSENT, MAX_WIDTH, NO_POOLING, Block, Form, Plan, encode, input_at
from bagjit._pytorch._handback import FP32_OR_LESS, can_run
from bagjit._pytorch._torch_private import has_global_hooks
from bagjit.nn._members import Member, known_members, members_of


def look_up(
    modules: Iterable[Member], features: tuple[int, ...], indices: Tensor, lookups: list[int]
) -> Sequence[Tensor] | None:
    """Each feature's rows in fp32, or None if a table has to be called.

    `features` gives each one's table, and `lookups` its number of rows.
    """
    known = None if has_global_hooks() else known_members(modules) or members_of(list(modules))
    if known is None or not can_run(*known[1]):
        return None
    members, tables = known
    are_embeddings = len(tables) == len(members.features) and all(
        f.reads_padding for f in members.features
    )
    if members.keys or members.capped or members.dtype not in FP32_OR_LESS or not are_embeddings:
        return None
    if max(table.shape[-1] for table in tables) > MAX_WIDTH:
        return None
    if (plan := members.plans.get(features)) is None:
        blocks = tuple(
            Block(
                torch.float32,
                (members.features[table]._replace(pooling=NO_POOLING),),
                (input_at(position, ABSENT, ABSENT, Form.FIXED),),
            )
            for position, table in enumerate(features, len(tables))
        )
        plan = members.plans[features] = encode(
            Plan(len(tables) + len(features), len(tables), blocks)
        )
    return run(plan, [*tables, *indices.split_with_sizes(lookups)])
