"""The optimizers. Each names its rule and its own arguments, in PyTorch's order."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from torch.optim.optimizer import ParamsT

from bagjit.optim._ftrl_state import FtrlForms
from bagjit.optim._fused import FusedOptimizer
from bagjit.optim._settings import KeywordOptions, Options

if TYPE_CHECKING:
    from typing_extensions import Unpack


class SGD(FusedOptimizer):
    """w -= lr * g; with momentum, m = momentum * m + (1 - dampening) * g takes the place of g.

    Args:
        params: Parameters, or groups of them.
        lr: The learning rate.
        momentum: If it is 0, there is no state.
        dampening: Scales down the gradient that enters m, from the second step on.
        weight_decay: It acts only on the rows that are updated.
        nesterov: Whether to step by g + momentum * m.
        **options: Those of the base class, `FusedOptimizer`.
    """

    _rule = "sgd"
    _torch_class = "SGD"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        **options: Unpack[KeywordOptions],
    ) -> None:
        own = {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        super().__init__(params, {"weight_decay": weight_decay, **options}, lr=lr, **own)


class Adagrad(FusedOptimizer):
    """s += g**2; w -= lr * g / (sqrt(s + initial_accumulator_value) + eps)

    Args:
        params: Parameters, or groups of them.
        lr: The learning rate.
        lr_decay: Step t has the rate lr / (1 + (t - 1) * lr_decay).
        weight_decay: It acts only on the rows that are updated.
        initial_accumulator_value: Is added to s as it is read.
        eps: Is added to the divisor.
        **options: Those of the base class, `FusedOptimizer`.
    """

    _rule = "adagrad"
    _torch_class: ClassVar[str | None] = "Adagrad"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        **options: Unpack[KeywordOptions],
    ) -> None:
        own = {"lr_decay": lr_decay, "initial_accumulator_value": initial_accumulator_value}
        super().__init__(params, {"weight_decay": weight_decay, **options}, lr=lr, eps=eps, **own)

    def share_memory(self) -> None:
        """Moves the state to shared memory. As in PyTorch, each process counts its own steps."""
        self._complete_state()
        for group in self.param_groups:
            for parameter in group["params"]:
                for name, tensor in self.state.get(parameter, {}).items():
                    if name != "step":
                        tensor.share_memory_()


class RowwiseAdagrad(Adagrad):
    """Adagrad with one sum for each row, of the mean of g**2.

    The arguments are `Adagrad`'s.
    """

    _rule = "rowwise_adagrad"
    _torch_class = None


class Adam(FusedOptimizer):
    """Adam on the rows that were looked up; the others and their state do not change.

    Args:
        params: Parameters, or groups of them.
        lr: The learning rate.
        betas: The rates at which the first and the second moment are kept.
        eps: Is added to the divisor.
        weight_decay: It acts only on the rows that are updated.
        amsgrad: True is refused.
        decoupled_weight_decay: PyTorch's name for `decay="decoupled"`.
        **options: Those of the base class, `FusedOptimizer`.
    """

    _rule = "adam"
    _torch_class: ClassVar[str | None] = "Adam"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = False,
        **options: Unpack[KeywordOptions],
    ) -> None:
        if amsgrad:
            raise ValueError(f"amsgrad = {amsgrad!r}: must be False in bagjit.optim")
        if decoupled_weight_decay and options.setdefault("decay", "decoupled") != "decoupled":
            raise ValueError(f"decay = {options['decay']!r}: contradicts decoupled_weight_decay")
        super().__init__(
            params, {"weight_decay": weight_decay, **options}, lr=lr, betas=betas, eps=eps
        )


class AdamW(Adam):
    """Adam whose defaults are `weight_decay=1e-2` and `decay="decoupled"`.

    Args:
        params: Parameters, or groups of them.
        lr: The learning rate.
        betas: The rates at which the first and the second moment are kept.
        eps: Is added to the divisor.
        weight_decay: It acts only on the rows that are updated.
        amsgrad: True is refused.
        **options: Those of the base class, `FusedOptimizer`.
    """

    _torch_class = "AdamW"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Unpack[KeywordOptions],
    ) -> None:
        options.setdefault("decay", "decoupled")
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)

    def _read_saved(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """As in PyTorch, the state of an Adam does not turn its decay into L2."""
        read = super()._read_saved(state_dict)
        groups = list(read["param_groups"])
        for number, own in enumerate(self.param_groups[: len(groups)]):
            if own["decay"] == "decoupled":
                groups[number] = groups[number] | {"decay": "decoupled"}
        return read | {"param_groups": groups}


class SparseAdam(Adam):
    """Adam that adds eps before it corrects the second moment's bias, as torch.optim's does.

    Args:
        params: Parameters, or groups of them.
        lr: The learning rate.
        betas: The rates at which the first and the second moment are kept.
        eps: Is added to the divisor.
        **options: Those of the base class, `FusedOptimizer`.
    """

    _rule = "sparse_adam"
    _torch_class = "SparseAdam"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        **options: Unpack[Options],
    ) -> None:
        # No more come by position, since PyTorch's has `maximize` where Adam has `weight_decay`.
        super().__init__(params, lr, betas, eps, **options)


class PartialRowwiseAdam(Adam):
    """Adam with one second moment for each row, of the mean of g**2.

    The arguments are `Adam`'s.
    """

    _rule = "partial_rowwise_adam"
    _torch_class = None


class LAMB(Adam):
    """Adam's step plus decay, scaled in each row by the norm of the row over that of the step.

    The arguments are `Adam`'s.
    """

    _rule = "lamb"
    _torch_class = None


class PartialRowwiseLAMB(Adam):
    """LAMB with one second moment for each row, of the mean of g**2.

    The arguments are `Adam`'s.
    """

    _rule = "partial_rowwise_lamb"
    _torch_class = None


class LARS(FusedOptimizer):
    """Momentum SGD, scaled in each row by eta * |w| / (|g| + weight_decay * |w|).

    Args:
        params: Parameters, or groups of them.
        lr: The learning rate.
        momentum: The rate at which earlier steps are kept.
        eta: The trust coefficient.
        **options: Those of the base class, `FusedOptimizer`.
    """

    _rule = "lars"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        momentum: float = 0.9,
        *,
        eta: float = 1e-3,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, options, lr=lr, momentum=momentum, eta=eta)


class FTRL(FtrlForms):
    """FTRL-Proximal (McMahan and others, KDD 2013), whose alpha is `lr`. `l1` gives exact zeros.

    Args:
        params: Parameters, or groups of them.
        lr: The learning rate.
        beta: Is added to the root of the sum of squares.
        l1: The L1 penalty.
        l2: The L2 penalty.
        initial_accumulator_value: Is added to the sum of squares as it is read.
        **options: Those of the base class, `FusedOptimizer`.
    """

    _rule = "ftrl"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        *,
        beta: float = 1.0,
        l1: float = 0.0,
        l2: float = 0.0,
        initial_accumulator_value: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        own = {"l1": l1, "l2": l2, "initial_accumulator_value": initial_accumulator_value}
        super().__init__(params, options, lr=lr, beta=beta, **own)
