"""ATen's operators that the exporter translates wrongly for some values. NotImplemented leaves a call to it."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._decomp import get_decompositions

from ._signature import Unsupported

aten = torch.ops.aten

SMALL = 0.5  # below this, adding 1 loses digits
HUGE, SHRINKING = 2.0**48, 2.0**80  # float32 holds the squares of values below the first, and of others over the second


def _as_float(x: Tensor) -> Tensor:
    return x.to(torch.result_type(x, 1.0))


def _log1p(x: Tensor) -> Tensor:
    x = _as_float(x)
    return torch.where(x.abs() < SMALL, 2 * (x / (2 + x)).atanh(), (1 + x).log())


def _expm1(x: Tensor) -> Tensor:
    x = _as_float(x)
    half = (x / 2).tanh()
    return torch.where(x.abs() < SMALL, 2 * half / (1 - half), x.exp() - 1)


def _log_sigmoid(x: Tensor) -> Tensor:
    return x.clamp(max=0) - _log1p((-x.abs()).exp())


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    def has_sign(value: Tensor) -> Tensor:
        return (value < 0) | (1 / value < 0)

    y, x = (_as_float(value.to(torch.result_type(y, x))) for value in (y, x))
    angle = torch.where(y.abs() == x.abs(), (y != 0).to(y.dtype), (y / x).abs()).atan()
    angle = torch.where(has_sign(x), math.pi - angle, angle)
    return torch.where(has_sign(y), -angle, angle)


def _sign(x: Tensor) -> Any:
    """In PyTorch, that of NaN is 0."""
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype) if x.is_floating_point() else NotImplemented


def _logit(x: Tensor, eps: float | None = None) -> Tensor:
    x = _as_float(x)
    if eps is not None and eps >= 0:
        x = torch.where(x < eps, eps, torch.where(x > 1 - eps, 1 - eps, x))
    return (x / (1 - x)).log()


def _std(x: Tensor, dim: list[int] | None = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
    """The squares may overflow where their root does not, so huge values are first divided by a power of two."""
    if x.dtype not in (torch.float32, torch.bfloat16) or not x.ndim:
        return NotImplemented
    axes = dim or list(range(x.ndim))
    is_huge = (x.abs() > HUGE).any(axes, keepdim=True)
    root = torch.where(is_huge, x / SHRINKING, x).var(axes, correction=correction, keepdim=True).sqrt()
    root = torch.where(is_huge, root * SHRINKING, root)
    return root if keepdim else root.squeeze(axes)


def _std_mean(
    x: Tensor, dim: list[int] | None = None, *, correction: float | None = None, keepdim: bool = False
) -> Any:
    root = _std(x, dim, correction=correction, keepdim=keepdim)
    return root if root is NotImplemented else (root, x.mean(dim or list(range(x.ndim)), keepdim=keepdim))


def _with_unbiased(rule: Callable[..., Any]) -> Callable[..., Any]:
    """For the overloads that take a truth value in place of the correction."""
    return lambda x, dim, unbiased=True, keepdim=False: rule(x, dim, correction=int(unbiased), keepdim=keepdim)


def _divide(x: Any, y: Any) -> tuple[Tensor, Tensor]:
    """Python's divmod, for floats. The floor of the rounded quotient would make 1 // 0.1 ten."""
    dtype, device = torch.result_type(x, y), (x if isinstance(x, Tensor) else y).device
    x, y = (v.to(dtype) if isinstance(v, Tensor) else torch.full((), v, dtype=dtype, device=device) for v in (x, y))
    rest = x.fmod(y)
    wraps = (rest != 0) & ((rest < 0) != (y < 0))
    quotient = ((x - rest) / y).round() - wraps.to(dtype)
    return torch.where(y == 0, x / y, quotient), torch.where(wraps, rest + y, rest)


def _remainder(x: Any, y: Any) -> Any:
    return _divide(x, y)[1] if torch.result_type(x, y).is_floating_point else NotImplemented


def _floor_divide(x: Any, y: Any, rounding_mode: str | None = "floor") -> Any:
    is_wrong = rounding_mode == "floor" and torch.result_type(x, y).is_floating_point
    return _divide(x, y)[0] if is_wrong else NotImplemented


def _scatter_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True) -> Any:
    if reduce != "mean":
        return NotImplemented
    total = (x if include_self else torch.zeros_like(x)).scatter_add(dim, index, source)
    count = torch.full_like(x, include_self, dtype=index.dtype).scatter_add(dim, index, torch.ones_like(index))
    mean = total.div(count.clamp(min=1), rounding_mode=None if x.is_floating_point() else "floor")
    return torch.where(count == 0, x, mean.to(x.dtype))


def _ignoring_addend(product: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Any]:
    """With a beta of 0, the addend may be anything, such as the NaNs of unwritten memory."""
    return lambda _addend, a, b, beta=1, alpha=1: product(a, b) * alpha if beta == 0 else NotImplemented


def _refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **_named: Any) -> NoReturn:
        raise Unsupported(f"the exporter gets {what} wrong")

    return refuse


def _average_pool(*arguments: Any) -> Any:
    divisor_override = arguments[6:]
    return _refusal("divisor_override")() if any(divisor_override) else NotImplemented


def _overloads(operator: Any) -> list[Any]:
    return [getattr(operator, name) for name in operator.overloads()]


_BY_OPERATOR = {
    aten.log1p: _log1p,
    aten.expm1: _expm1,
    aten.log_sigmoid: _log_sigmoid,
    aten.atan2: _atan2,
    aten.sign: _sign,
    aten.sgn: _sign,
    aten.heaviside: lambda x, values: torch.where(x == 0, values, (x > 0).to(x.dtype)),
    aten.logit: _logit,
    aten.remainder: _remainder,
    aten.floor_divide: _floor_divide,
    aten.scatter_reduce: _scatter_reduce,
    aten.addmm: _ignoring_addend(torch.mm),
    aten.addmv: _ignoring_addend(torch.mv),
    aten.baddbmm: _ignoring_addend(torch.bmm),
    aten.addbmm: _ignoring_addend(lambda a, b: torch.bmm(a, b).sum(0)),
    aten.avg_pool2d: _average_pool,
    aten.avg_pool3d: _average_pool,
    aten.angle: _refusal("angle"),
    aten.logcumsumexp: _refusal("logcumsumexp"),
    aten.special_erfcx: _refusal("erfcx"),
    aten.special_log_ndtr: _refusal("log_ndtr"),
}
DECOMPOSITIONS = {
    **{overload: rule for operator, rule in _BY_OPERATOR.items() for overload in _overloads(operator)},
    aten.std.correction: _std,
    aten.std.dim: _with_unbiased(_std),
    aten.std.default: lambda x, unbiased=True: _std(x, correction=int(unbiased)),
    aten.std_mean.correction: _std_mean,
    aten.std_mean.dim: _with_unbiased(_std_mean),
    aten.std_mean.default: lambda x, unbiased=True: _std_mean(x, correction=int(unbiased)),
    **dict.fromkeys([aten.div.Tensor_mode, aten.div.Scalar_mode], _floor_divide),
    **get_decompositions([aten.logaddexp, aten.logaddexp2, aten.xlogy, aten.special_xlog1py]),
}
_NAMES = {overload.name() for overload in DECOMPOSITIONS}


def is_decomposed(overload: Any) -> bool:
    """One that works in place counts, since the export replaces it by the other."""
    return overload.name().replace("_.", ".").removesuffix("_") in _NAMES
