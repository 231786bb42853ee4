"""The eight optimizers. Each only names its rule and its own arguments."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch.optim.optimizer import ParamsT

from bagjit.optim._fused import FusedOptimizer
from bagjit.optim._settings import Options

if TYPE_CHECKING:
    from typing_extensions import Unpack


class SGD(FusedOptimizer):
    """w -= lr * g"""

    _rule = "sgd"

    def __init__(self, params: ParamsT, lr: float = 1e-3, **options: Unpack[Options]) -> None:
        super().__init__(params, options, lr=lr)


class Adagrad(FusedOptimizer):
    """s += g**2; w -= lr * g / (sqrt(s) + eps)"""

    _rule = "adagrad"

    def __init__(
        self, params: ParamsT, lr: float = 1e-2, *, eps: float = 1e-10, **options: Unpack[Options]
    ) -> None:
        super().__init__(params, options, lr=lr, eps=eps)


class RowwiseAdagrad(Adagrad):
    """Adagrad with one sum for each row, of the mean of g**2."""

    _rule = "rowwise_adagrad"


class Adam(FusedOptimizer):
    """Adam on the rows that were looked up; the others and their state do not change."""

    _rule = "adam"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, options, lr=lr, betas=betas, eps=eps)


class PartialRowwiseAdam(Adam):
    """Adam with one second moment for each row, of the mean of g**2."""

    _rule = "partial_rowwise_adam"


class LAMB(Adam):
    """Adam's step plus decay, scaled in each row by the norm of the row over that of the step."""

    _rule = "lamb"


class PartialRowwiseLAMB(Adam):
    """LAMB with one second moment for each row, of the mean of g**2."""

    _rule = "partial_rowwise_lamb"


class LARS(FusedOptimizer):
    """Momentum SGD, scaled in each row by eta * |w| / (|g| + weight_decay * |w|)."""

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
