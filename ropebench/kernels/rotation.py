"""Rotation: the angles, `apply_rope` with its gradient, and the PyTorch implementation."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ropebench.errors import UsageError, unknown
from ropebench.kernels import dispatch

WITHOUT_FLOAT64 = ("mps",)


def angle_device(device: torch.device) -> torch.device:
    """Where the angles for tensors on this device are formed."""
    return torch.device("cpu") if device.type in WITHOUT_FLOAT64 else device


@dataclass(frozen=True, eq=False)
class Angles:
    """positions (batch or 1, length) times float64 frequencies (pairs,). A third axis gives each pair its own.

    Angles are always formed in float64: float32 is wrong in the second digit at position 1,000,000.
    """

    positions: Tensor
    frequencies: Tensor
    magnitude: float = 1.0
    _whole: "tuple[Angles, slice] | None" = None
    _tables: dict[torch.dtype, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def between(self, start: int, stop: int) -> "Angles":
        """The angles of tokens start..stop, sharing this object's tables."""
        if stop - start == self.positions.shape[1]:
            return self
        return Angles(self.positions[:, start:stop], self.frequencies, self.magnitude, (self, slice(start, stop)))

    def cos_sin(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Each (batch or 1, length, pairs), times the magnitude. Computed once for each dtype."""
        if self._whole is not None:
            whole, tokens = self._whole
            cos, sin = whole.cos_sin(dtype)
            return cos[:, tokens], sin[:, tokens]
        if dtype not in self._tables:
            angles = torch.atleast_3d(self.positions.to(torch.float64).contiguous()) * self.frequencies
            cos, sin = angles.cos(), angles.sin()
            if self.magnitude != 1:
                cos, sin = cos * self.magnitude, sin * self.magnitude
            self._tables[dtype] = cos.to(dtype), sin.to(dtype)
        return self._tables[dtype]


LAYOUTS = ("half", "interleaved")

Rotate = Callable[[tuple[Tensor, ...], Angles, bool, bool], tuple[Tensor, ...]]


def apply_rope(
    q: Tensor, k: Tensor, positions: Tensor, frequencies: Tensor, *, layout: str = "half", kernel: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Return q and k rotated. The inputs are left as they were.

    q is (batch, heads, length, head_dim), and k the same with as many or fewer heads. `positions` is (length,)
    or (batch, length). `frequencies` has one float64 entry per rotated pair; later dimensions pass through.
    Pair i is dimensions (i, i + pairs) in the layout "half", and (2i, 2i + 1) in "interleaved".
    """
    check_alike(q, k)
    batch, _, length, head_dim = q.shape
    positions = torch.as_tensor(positions, device=angle_device(q.device))
    if isinstance(frequencies, Tensor):
        frequencies = frequencies.to(positions.device)
    frequencies = torch.as_tensor(frequencies, dtype=torch.float64, device=positions.device)
    if k.shape[2] != length or positions.shape not in ((length,), (1, length), (batch, length)):
        raise UsageError(
            f"q has {length} tokens, so k must too, and positions must be ({length},) or ({batch}, {length}); "
            f"k has {k.shape[2]} and positions is {tuple(positions.shape)}."
        )
    if positions.dtype in (torch.float16, torch.bfloat16):
        raise UsageError(f"Positions in {positions.dtype} are already rounded. Pass integers.")
    if frequencies.ndim != 1 or 2 * frequencies.shape[0] > head_dim:
        raise UsageError(f"frequencies must list at most {head_dim // 2} pairs; it is {tuple(frequencies.shape)}.")
    angles = Angles(positions if positions.ndim == 2 else positions[None], frequencies.contiguous())
    if positions.is_cpu and not frequencies.requires_grad:
        angles = _remembered(angles)
    q, k = rotate((q, k), angles, layout, kernel)
    return q, k


_latest: deque[Angles] = deque(maxlen=1)


def _remembered(angles: Angles) -> Angles:
    """The last call's angles if they are equal in value, so that a model's layers share one table of cos and sin."""
    for known in list(_latest):
        alike = known.positions.dtype == angles.positions.dtype and torch.equal(known.positions, angles.positions)
        if alike and torch.equal(known.frequencies, angles.frequencies):
            return known
    kept = Angles(angles.positions.detach().clone(), angles.frequencies.clone())
    _latest.append(kept)
    return kept


def check_alike(q: Tensor, k: Tensor) -> None:
    if q.ndim != 4 or k.ndim != 4 or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        raise UsageError(
            "q and k must be (batch, heads, length, head_dim) with one batch and head_dim; "
            f"they are {tuple(q.shape)} and {tuple(k.shape)}."
        )
    if (q.dtype, q.device) != (k.dtype, k.device) or not q.is_floating_point():
        raise UsageError(
            f"q and k need one floating dtype and one device; they are {q.dtype} on {q.device} "
            f"and {k.dtype} on {k.device}."
        )


def is_interleaved(layout: str) -> bool:
    if layout not in LAYOUTS:
        raise unknown("layout", layout, LAYOUTS)
    return layout == "interleaved"


def rotate(tensors: tuple[Tensor, ...], angles: Angles, layout: str, kernel: str) -> tuple[Tensor, ...]:
    """Rotate one or two tensors of the same length by the same angles."""
    device, dtype = tensors[0].device, tensors[0].dtype
    interleaved = is_interleaved(layout)
    fused = dispatch.may_fuse(kernel, device, dtype) and (kernel == "fused" or _fused_works(device, dtype))
    fused &= angles.positions.ndim == 2  # The rotation kernel takes one position for all of a token's pairs.
    if angles.frequencies.shape[0] == 0:
        return tensors
    run: Rotate = _rotate_pytorch
    if fused:
        from ropebench.kernels import rotation_triton

        run = rotation_triton.rotate
    dispatch.record("rotation:triton" if fused else "rotation:reference")
    if torch.is_grad_enabled() and any(x.requires_grad for x in (angles.frequencies, *tensors)):
        return _Rotation.apply(run, angles, interleaved, False, angles.frequencies, *tensors)
    return run(tensors, angles, interleaved, False)


@cache
def _fused_works(device: torch.device, dtype: torch.dtype) -> bool:
    x = dispatch.probe(device, dtype, 1, 2, 48, 64)
    positions, frequencies = torch.arange(48) + 10**6, 0.75 ** torch.arange(32.0)
    return dispatch.agrees("rotation", lambda kernel: apply_rope(x, x, positions, frequencies, kernel=kernel)[0])


class _Rotation(torch.autograd.Function):
    """The gradient of a rotation is the opposite rotation, so one kernel serves both directions."""

    @staticmethod
    def forward(
        ctx: Any, run: Rotate, angles: Angles, interleaved: bool, inverse: bool, frequencies: Tensor, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        results = run(tensors, angles, interleaved, inverse)
        ctx.call = run, angles, interleaved, inverse
        # Saving the angles' tensors lets autograd notice if they are changed in place.
        guarded = (None if t.is_inference() else t for t in (angles.positions, frequencies))
        ctx.save_for_backward(*guarded, *(results if frequencies.requires_grad else ()))
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        run, angles, interleaved, inverse = ctx.call
        frequency_grad = None
        if results := ctx.saved_tensors[2:]:
            pairs = angles.frequencies.shape[0]
            angle_grad = sum(_angle_grad(y, grad, pairs, interleaved) for y, grad in zip(results, grads, strict=True))
            frequency_grad = (torch.atleast_3d(angles.positions) * angle_grad).sum((0, 1)) * (-1 if inverse else 1)
        rotated_back = _Rotation.apply(run, angles, interleaved, not inverse, angles.frequencies, *grads)
        return None, None, None, None, frequency_grad, *rotated_back


def _angle_grad(result: Tensor, grad: Tensor, pairs: int, interleaved: bool) -> Tensor:
    """The gradient of each angle, (batch, length, pairs): the cross product of a pair with its gradient."""
    shape, axis = ((pairs, 2), -1) if interleaved else ((2, pairs), -2)
    wide = torch.promote_types(result.dtype, torch.float32)
    (x, y), (dx, dy) = (t[..., : 2 * pairs].to(wide).unflatten(-1, shape).unbind(axis) for t in (result, grad))
    return (x * dy - y * dx).sum(1).to(angle_device(result.device)).double()


CACHED_ELEMENTS = 1 << 19


def _rotate_pytorch(
    tensors: tuple[Tensor, ...], angles: Angles, interleaved: bool, inverse: bool
) -> tuple[Tensor, ...]:
    """Rotate each (batch, heads, length, head_dim) tensor into a new one."""
    dtype = torch.promote_types(tensors[0].dtype, torch.float32) if interleaved else tensors[0].dtype
    cos, sin = (table[:, None].to(tensors[0].device) for table in angles.cos_sin(dtype))
    if inverse:
        sin = -sin
    if interleaved:
        phase = torch.complex(cos, sin)
        return tuple(_rotate_interleaved(x, phase, dtype) for x in tensors)
    cos, sin = torch.cat((cos, cos), -1), torch.cat((-sin, sin), -1)
    return tuple(_rotate_half(x, cos, sin) for x in tensors)


def _rotate_half(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    width = cos.shape[-1]
    # Heads and tokens keep their order in memory, which makes the swap a few plain copies.
    axes = (1, 2) if x.stride(1) < x.stride(2) else (1, 1)
    first, second, rest = x.transpose(*axes).tensor_split((width // 2, width), -1)
    out = torch.cat((second, first, rest) if rest.shape[-1] else (second, first), -1).transpose(*axes)
    out[..., :width].mul_(signed_sin).addcmul_(x[..., :width], cos)
    return out


def _rotate_interleaved(x: Tensor, phase: Tensor, real: torch.dtype) -> Tensor:
    """One complex multiplication."""
    width, out = 2 * phase.shape[-1], torch.empty_like(x)
    out[..., width:] = x[..., width:]
    x, rotated = x[..., :width], out[..., :width]
    if x.dtype == real and _pairs_aligned(x) and _pairs_aligned(rotated):
        torch.mul(x.view(phase.dtype), phase, out=rotated.view(phase.dtype))
        return out
    # Widen a few tokens at a time, so that on a CPU the wide copies never leave the cache.
    step = max(1, CACHED_ELEMENTS * x.shape[2] // max(1, x.numel()) if x.is_cpu else x.shape[2])
    for source, target, part in zip(x.split(step, 2), rotated.split(step, 2), phase.split(step, 2), strict=True):
        batch, heads, tokens, _ = source.shape
        wide = phase.new_empty(batch, tokens, heads, width // 2).transpose(1, 2)
        wide.view(real).copy_(source)
        target.copy_(wide.mul_(part).view(real))
    return out


def _pairs_aligned(x: Tensor) -> bool:
    """Whether adjacent dimensions can be viewed as complex numbers."""
    return x.stride(-1) == 1 and not any(step % 2 for step in (*x.stride()[:-1], x.storage_offset()))
