"""For an optimizer's pre-hook, which runs before the closure that computes the gradients."""

from collections.abc import Callable
from typing import Any

StepArguments = tuple[tuple[Any, ...], dict[str, Any]]


def once_gradients_exist(
    action: Callable[[], None], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> StepArguments | None:
    """Acts now, or after the step's closure. Returns what the hook must return."""
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if closure is None:
        action()
        return None

    def closure_and_action() -> object:
        loss = closure()
        action()
        return loss

    if len(args) > 1:
        return (args[0], closure_and_action, *args[2:]), kwargs
    return args, kwargs | {"closure": closure_and_action}
