"""The FLOPs and bytes of one operation, from plain shapes. It needs no JAX.

Operations go by their names in a jaxpr ("dot_general") or in HLO ("dot", "reduce-window").
"""

import functools
import math
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

_KINDS = {
    "matmul": "dot dot_general ragged_dot ragged_dot_general scaled_dot",
    "pairs": "pairwise_dots pairwise_dots_gradient",
    "convolution": "conv_general_dilated convolution",
    "elementwise": """abs add add_any and ceil clamp clz compare complex conj convert
        convert_element_type count_leading_zeros div divide eq eq_to floor fma ge gt imag
        integer_pow is_finite le le_to lt lt_to max maximum min minimum mul mulhi multiply ne neg
        negate nextafter not one_minus_square or popcnt population_count real reduce_precision rem
        remainder round round_nearest_afz round_nearest_even select select_n shift_left
        shift_right_arithmetic shift_right_logical sign square stochastic_convert sub subtract
        xor""",
    "transcendental": """acos acosh asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt cos cosh
        cosine digamma erf erf_inv erfc exp exp2 expm1 exponential exponential_minus_one igamma
        igammac lgamma log log1p log2 log_plus_one logistic polygamma pow power rsqrt sin sine sinh
        sqrt tan tanh zeta""",
    "reduction": """argmax argmin cumlogsumexp cummax cummin cumprod cumsum reduce reduce_and
        reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor""",
    "window": """reduce_window reduce_window_max reduce_window_min reduce_window_sum
        select_and_gather_add select_and_scatter select_and_scatter_add""",
    "sort": "approx_top_k sort top_k topk",
    "gather": "dynamic_slice gather",
    "scatter": """dynamic_update_slice scatter scatter_add scatter_max scatter_min scatter_mul
        scatter_sub""",
    "random": "random_bits rng rng_bit_generator rng_uniform threefry2x32",
    "movement": """broadcast broadcast_in_dim concatenate copy copy_start iota pad relayout rev
        reverse slice split stack tile transpose unstack""",
    "collective": """all_gather all_gather_invariant all_gather_reduced all_gather_start all_reduce
        all_reduce_start all_to_all collective_broadcast collective_permute
        collective_permute_start pmax pmin ppermute psum psum_invariant ragged_all_to_all
        reduce_scatter unreduced_psum unreduced_reduce_scatter""",
    "free": """add_dependency after_all all_gather_done all_reduce_done axis_index bitcast
        bitcast_convert bitcast_convert_type collective_permute_done constant copy_done create_token
        device_put dim_as_value empty empty2 expand_dims get_tuple_element layout_constraint name
        opt_barrier optimization_barrier parameter partition_id pbroadcast platform_index pvary
        random_clone random_fold_in random_seed random_split random_unwrap random_wrap replica_id
        reshape reshard sharding_constraint squeeze stop_gradient tuple""",
}
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names.split()}
#: Threefry's 20 rounds of add, rotate and xor, with its key schedule, for each word drawn.
_OPERATIONS_PER_DRAW = 110


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    #: NumPy's name or HLO's: "bfloat16" or "bf16".
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return -(-self.size * bits(self.dtype) // 8)


class Work(NamedTuple):
    #: A multiply-add is 2. None if no rule gives it.
    flops: int | None
    #: Read plus written.
    bytes: int


@functools.cache
def bits(dtype: str) -> int:
    if dtype in ("token", "opaque", "float0"):
        return 0
    width = re.match(r"[a-z]+(\d+)", dtype)
    return int(width[1]) if width else 8


def kind_of(name: str) -> str:
    """A key of `_KINDS`, or "unknown"."""
    return _KIND_OF.get(name.replace("-", "_"), "unknown")


def work(
    name: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    terms: int | Fraction | None = None,
) -> Work:
    """What one run of an operation does, on its own.

    Args:
        terms: How many terms make up each output element, which shapes alone do not tell: the
            product of a dot's contracted sizes, a convolution's kernel size over its output
            features, or a window's size.
    """
    kind = kind_of(name)
    return Work(_flops(name, kind, inputs, outputs, terms), _bytes(name, kind, inputs, outputs))


def updates_of(name: str, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """The values that a scatter writes. HLO's takes n arrays, the indices and n updates."""
    return inputs[1:2] if name.startswith("dynamic") else inputs[len(inputs) // 2 + 1 :]


def _flops(
    name: str,
    kind: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    terms: int | Fraction | None,
) -> int | None:
    made = outputs[0].size if outputs else 0
    match kind:
        case "matmul" | "convolution":
            return None if terms is None else int(2 * made * terms)
        case "pairs":
            # A product for each pair, and in the gradient one for each of the pair's two fields.
            is_gradient = name.endswith("gradient")
            return 2 * (2 * inputs[0].size if is_gradient else made) * inputs[-1].shape[-1]
        case "window":
            # The gradient of pooling has a window for each element of the smaller array.
            windows = min(t.size for t in (*inputs[:2], *outputs) if t.shape or not made > 1)
            return None if terms is None else int(windows * terms)
        case "elementwise" | "transcendental":
            return made
        case "reduction":
            return inputs[0].size
        case "sort":
            length = max(inputs[0].shape, default=1) if terms is None else int(terms)
            return inputs[0].size * max(length - 1, 0).bit_length()
        case "scatter":
            return 0 if name.startswith("dynamic") else updates_of(name, inputs)[0].size
        case "random":
            return _OPERATIONS_PER_DRAW * max(t.size for t in outputs)
        case "unknown":
            return None
    return 0


def _bytes(name: str, kind: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> int:
    read, written = (sum(t.bytes for t in side) for side in (inputs, outputs))
    if kind == "free":
        return 0
    if kind == "gather" or name == "slice":
        # Only the rows that are asked for.
        return read - inputs[0].bytes + 2 * written
    if kind == "scatter":
        # In place. All but a plain overwrite read the old values, and HLO's name does not say.
        updates = sum(t.bytes for t in updates_of(name, inputs))
        return read - written + updates * (1 if name.startswith("dynamic") else 2)
    return read + written
