"""Refuses an Optax wrapper that would govern the dense weights and silently skip the tables.

Tables have optimizers of their own, and their gradients never pass through Optax. So a clip or an
accumulation in the dense optimizer would apply to only a part of the model.
"""

import optax

from oarlock._base.checks import check_optimizer
from oarlock._base.types import PyTree
from oarlock._compat.jaxprs import all_equations
from oarlock.training._optimizers import traced_update

_CLIP_NORM = "For one clip over both, drop it and pass Trainer(clip_norm=)."
_ACCUMULATE = (
    "To accumulate for both, drop it, and give larger batches with Trainer(micro_batches=)."
)
_CONDITION = "To leave steps out for both, drop it and leave their batches out of the data."
#: By the name of the wrapper, the way to get its effect on the whole model.
_WAYS_OUT = {
    "adaptive_grad_clip": _CLIP_NORM,
    "clip_by_global_norm": _CLIP_NORM,
    "normalize_by_update_norm": _CLIP_NORM,
    "clip": "Give the tables' optimizers clip_gradient= too.",
    "MultiSteps": _ACCUMULATE,
    "apply_every": _ACCUMULATE,
    "conditionally_mask": _CONDITION,
    "conditionally_transform": _CONDITION,
    "reduce_on_plateau": "To slow both down, give each optimizer a schedule.",
    "differentially_private_aggregate": "The tables would have no privacy: freeze them.",
    "sam": "Freeze the tables, as they would be trained on its ascending steps too.",
}


class _DenseOnly(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """The type of what `dense_only` gives."""


def dense_only(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Says that an optimizer's wrappers are meant for the dense weights alone.

    A `Trainer` with tables refuses Optax's clipping, `MultiSteps` and the like, because tables have
    optimizers of their own, which those would not reach.

    Args:
        optimizer: The whole dense optimizer. Its updates and its state stay as they are.

    Example:
        >>> import optax, oarlock as ol
        >>> clipped = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.01))
        >>> optimizer = ol.training.dense_only(clipped)
    """
    check_optimizer(optimizer)
    return _DenseOnly(optimizer.init, optax.with_extra_args_support(optimizer).update)


def check_reaches_tables(optimizer: optax.GradientTransformation, trained: PyTree) -> None:
    """Refuse the dense optimizer of a model with trained tables, if it has such a wrapper.

    `apply_if_finite` is not one: the trainer gives neither part a step that is not finite.
    """
    if isinstance(optimizer, _DenseOnly):
        return
    # An optimizer is a pair of closures, but each of its operations records where it was traced.
    for equation in all_equations(traced_update(optimizer, trained)):
        traceback = equation.source_info.traceback
        if traceback is None:
            continue
        codes, _ = traceback.raw_frames()
        for code in codes:
            name = code.co_qualname.partition(".")[0]
            if name in _WAYS_OUT and code.co_filename.startswith(optax.__path__[0]):
                raise ValueError(
                    f"Optax's {name} would govern only the dense weights, and not the tables. "
                    f"{_WAYS_OUT[name]} If it is meant for the dense weights alone, wrap the "
                    "optimizer in oarlock.training.dense_only."
                )
