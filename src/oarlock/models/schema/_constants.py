"""The constants that give a ready model's weights their meaning."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelConstants:
    """Numbers that users do not set, but that a model's predictions depend on.

    The defaults are for new models. A schema stores the values that its model was trained with,
    so changing a default changes no stored model.

    Attributes:
        pieces: The number of linear pieces in the function of each numeric feature.
        penalty: The default L2 penalty on every weight is this over the number of rows, as if the
            weight's prior variance were `1 / penalty`. Each feature's weights are multiplied by a
            scale that turns this into the feature's own prior.
        min_vector_scale: A feature's vector gets half the scale of its linear weight, but at least
            this much.
        max_vector_scale: The vector gets at most this scale.
        numeric_vector_scale: The scale of a numeric feature's vector, which has few weights to
            overfit with.
        slope_scale: The scale of a numeric feature's overall slope, and of all its bends together.
        cross_layers: The number of DCNv2's cross layers.
        cross_rank: Their rank.
    """

    pieces: int = 32
    penalty: float = 100
    min_vector_scale: float = 0.5
    max_vector_scale: float = 3.0
    numeric_vector_scale: float = 1.5
    slope_scale: float = 2
    cross_layers: int = 2
    cross_rank: int = 32
