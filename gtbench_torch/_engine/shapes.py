"""Check types and shapes, and bring the inputs into one layout without copying them."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import Message, Option, make_value_error
from .._ops.devices import copy_from_host

#: Counting packs a length into 31 bits.
MAX_LENGTH = 2**31 - 1
MAX_DECODED_CLASSES = 256

_NATIVE_DTYPES = frozenset(
    {torch.uint8, torch.uint16, torch.uint32, torch.uint64, torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.float16, torch.bfloat16, torch.float32, torch.float64}
)


class Inputs(NamedTuple):
    preds: Tensor  # labels [B, L] or scores [B, L, C]
    target: Tensor  # labels [B, L] or one-hot [B, L, C]
    mask: Tensor | None  # [B, L]

    def mask_unless(self, condition: Tensor) -> Inputs:
        """Return the inputs, fully masked unless the 0-d bool `condition` is true, without synchronizing."""
        if self.mask is None:
            return self._replace(mask=condition.view(torch.uint8).expand(self.target.shape[:2]))
        return self._replace(mask=torch.where(condition, self.mask, 0))


def arrange_inputs(preds: Any, target: Any, mask: Any, class_dim: int | None, channels: int, one_row: bool) -> Inputs:
    """Check the inputs, and give them a batch axis first and any class axis last.

    ``channels`` is the highest label id plus one. ``one_row`` says that no batch axis is expected.
    """
    preds = _validate_input_tensor("preds", preds)
    target = _validate_input_tensor("target", target)
    shapes = preds.shape, target.shape
    if len(shapes[0]) > 2:
        _check_heads("preds", preds, target)
    if class_dim is not None and (axis := _find_one_hot_axis(preds, target, class_dim, channels, one_row)) is not None:
        target = target.movedim(axis, -1)
        if preds.dim() == target.dim():
            preds = preds.movedim(axis, -1)
        positions = target.shape[:-1]
        if preds.shape not in (target.shape, positions):
            raise _make_shape_error(*shapes)
    else:
        positions = shapes[1]
        if len(positions) not in (1, 2):
            hint = Message("; for a one-hot target, give {class_dim}") if len(positions) == 3 else ""
            raise make_value_error("{target} has the shape {}, but must be [B, L] or [L]{}", list(positions), hint)
        if shapes[0] != positions and (axis := _find_class_axis(shapes[0], positions, class_dim)) != len(positions):
            preds = preds.transpose(axis, -1)  # the class axis is one of the last two
    if len(shapes[0]) > len(positions):
        _check_scores(preds)
    if mask is not None:
        mask = _validate_input_tensor("mask", mask)
        if mask.shape != positions:
            raise make_value_error(
                "mask has the shape {}, but the {target}'s positions are {}", list(mask.shape), list(positions)
            )
    if positions[-1] > MAX_LENGTH:
        raise ValueError(
            f"a row has {positions[-1]:,} positions, but the limit is {MAX_LENGTH:,}; cut it between genes"
        )
    if len(positions) == 1:
        return Inputs(preds[None], target[None], None if mask is None else mask[None])
    return Inputs(preds, target, mask)


def validate_input_devices(inputs: Inputs, device: torch.device) -> Inputs:
    """Return `inputs` with a CPU mask moved to `device`. Raise ValueError if a tensor is on another device."""
    preds, target, mask = inputs
    if preds.device == device == target.device and (mask is None or mask.device == device):
        return inputs
    inputs = inputs if mask is None else inputs._replace(mask=copy_from_host(mask, device))
    for name, tensor in zip(Inputs._fields, inputs, strict=True):
        if tensor is not None and tensor.device != device:
            raise make_value_error(
                "{} is on {}, but the metric is on {}; move one with .to(device)", Option(name), tensor.device, device
            )
    return inputs


def _validate_input_tensor(name: str, tensor: Any) -> Tensor:
    """Validate `tensor`, the argument `name`, and return it detached and in a dtype that back ends read."""
    if not isinstance(tensor, Tensor):
        raise make_value_error(
            "{} must be a tensor, not {}; evaluate() takes arrays and lists", Option(name), type(tensor).__name__
        )
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise make_value_error("{} is sparse or nested; pass a dense, padded tensor", Option(name))
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.dtype in _NATIVE_DTYPES:
        return tensor
    if tensor.dtype is torch.bool:
        return tensor.view(torch.uint8)
    if tensor.dtype.is_floating_point:  # the 8-bit floats
        return tensor.float()
    raise make_value_error("{} has the type {}; pass integers or floats", Option(name), tensor.dtype)


def _check_heads(name: str, preds: Tensor, target: Tensor | None = None) -> None:
    """Raise ValueError, with a conversion hint, if `preds` is shaped like two strand heads or multi-label output."""
    shape = preds.shape
    # Integers cannot be scores, so their 2 is no class axis.
    are_labels = len(shape) == 3 and target is not None and target.shape == shape and not preds.is_floating_point()
    if (len(shape) == 4 or are_labels) and shape[1] == 2:
        raise make_value_error(
            "{} has the shape {}, which looks like two strand heads; make a row of each with .flatten(0, 1), as of "
            "all that has this axis, and repeat any ids and starts. If the minus head is the second and lies in the "
            "order of the plus strand, also pass reverse=[False, True] * {}",
            Option(name), list(shape), shape[0],
        )  # fmt: skip
    if len(shape) == 4 and shape[3] == 2:
        raise make_value_error(
            "{} has the shape {}, which looks like (absent, present) for each feature; make labels of it with "
            "multilabel_track, or scores for a decoder with convert_multilabel_scores",
            Option(name), list(shape),
        )  # fmt: skip


def _find_one_hot_axis(preds: Tensor, target: Tensor, class_dim: int, channels: int, one_row: bool) -> int | None:
    """Return the class axis of a one-hot `target`, or None if it holds labels."""
    if target.dim() != 2:
        return class_dim if target.dim() == 3 else None
    # One row of one-hot labels looks like a batch of labels, but for its few classes and the float scores beside it.
    can_be_class_axis = [2 <= size <= channels for size in target.shape]
    axis = 0 if class_dim == -2 or (class_dim == 1 and can_be_class_axis[0]) else 1
    if one_row or preds.dim() == 1:
        return axis
    if preds.dim() != 2 or not preds.is_floating_point() or not can_be_class_axis[axis]:
        return None
    if axis == 0:
        raise make_value_error(
            "{preds} of shape {} could be one row of scores or a batch of labels; add the batch axis to scores and "
            "{target}, or pass labels as integers",
            list(preds.shape),
        )
    return axis


@functools.lru_cache(maxsize=256)
def _find_class_axis(scores: torch.Size, positions: torch.Size, class_dim: int | None) -> int:
    """Return the axis whose removal from the shape `scores` gives `positions`; `class_dim` resolves ambiguity."""
    candidate_axes = [
        axis for axis in (len(scores) - 2, len(scores) - 1) if scores[:axis] + scores[axis + 1 :] == positions
    ]
    if len(scores) != len(positions) + 1 or not candidate_axes:
        raise _make_shape_error(scores, positions)
    if len(candidate_axes) == 1 and (class_dim is None or len(positions) == 1):
        return candidate_axes[0]
    if class_dim is None:
        raise make_value_error(
            "{preds} has the shape {}, where two axes could hold the classes; give {class_dim}", list(scores)
        )
    axis = min(class_dim, len(scores) - 1) % len(scores)
    if axis not in candidate_axes:
        template = "{} does not fit {preds} of shape {} and a {target} of shape {}; pass {class_dim}"
        raise make_value_error(
            template, Option("class_dim", class_dim), list(scores), list(positions), class_dim=candidate_axes[0]
        )
    return axis


def _check_scores(scores: Tensor) -> None:
    if not scores.is_floating_point():
        raise make_value_error("{preds} has a class axis but the type {}; pass float scores, or labels", scores.dtype)
    if scores.shape[-1] < 2:
        raise make_value_error(
            "{preds} has a class axis of size {}; pass a score for each label id, or labels", scores.shape[-1]
        )


def _make_shape_error(preds: torch.Size, target: torch.Size) -> ValueError:
    return make_value_error(
        "{preds} has the shape {} and {target} {}; {preds} must be labels at the {target}'s positions, or scores "
        "with one more axis for the classes",
        list(preds),
        list(target),
    )


def arrange_scores(
    scores: Any, mask: Any, lengths: tuple[int, ...], class_dim: int | None, channels: int
) -> tuple[Tensor, Tensor | None]:
    """Return `scores` as ``[B, L, C]`` and `mask` as uint8, without a target. `lengths` are candidates for L."""
    scores = _validate_input_tensor("scores", scores)
    _check_heads("scores", scores)
    if scores.dim() not in (2, 3) or not scores.is_floating_point():
        raise ValueError(f"scores must be floats [B, L, C] or [B, C, L], not {scores.dtype} {list(scores.shape)}")
    if mask is not None:
        mask = copy_from_host(_validate_input_tensor("mask", mask), scores.device)
        lengths = tuple(mask.shape[-1:])
    shape = list(scores.shape)
    axes = [-1, -2]
    axes = [axis for axis in axes if shape[-3 - axis] in lengths] or axes
    if class_dim is not None and (
        len(axes) > 1 or scores.dim() == 3
    ):  # as in `_find_class_axis`, one row may overrule it
        axes = [min(class_dim, scores.dim() - 1) % scores.dim() - scores.dim()]
    elif len(axes) > 1:
        axes = [axis for axis in axes if shape[axis] == channels] or [a for a in axes if 2 <= shape[a] <= channels]
    if len(axes) != 1:
        raise ValueError(f"scores has the shape {shape}, in which the class axis is ambiguous; give class_dim")
    scores = scores.movedim(axes[0], -1)
    if scores.shape[-2] > MAX_LENGTH or scores.shape[-1] > MAX_DECODED_CLASSES:
        limits = f"{MAX_LENGTH:,} positions and {MAX_DECODED_CLASSES} classes"
        raise ValueError(f"scores has the shape {shape}, but the limits are {limits}; check class_dim")
    if mask is not None:
        if mask.shape != scores.shape[:-1] or mask.device != scores.device:
            expected = f"{list(scores.shape[:-1])} on {scores.device}"
            raise ValueError(f"mask is {list(mask.shape)} on {mask.device}, but the scores' positions are {expected}")
        scored = mask == 1
        if not (scored | (mask == 0)).all():
            raise ValueError("mask must be True or 1 where a position is decoded, else False or 0")
        mask = scored.view(torch.uint8).reshape(-1 if scored.numel() else len(scores), scores.shape[-2])
    return scores if scores.dim() == 3 else scores[None], mask
