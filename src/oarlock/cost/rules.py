"""The FLOPs and bytes of one operation, from plain shapes.

The estimator applies these rules to a jaxpr and the profiler to HLO, so an operation may go by
either name: "dot_general" or "dot", "reduce_window" or "reduce-window". To give an operation a
rule, add its names to the kind in `_KINDS` that does the same work.
"""

import functools
import math
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

#: The kinds of operation, each with the names of its members. "pairs" is Oarlock's own kernel for
#: the dot products of all pairs of fields. A "free" operation does no work worth counting.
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
_KIND_BY_NAME = {name: kind for kind, names in _KINDS.items() for name in names.split()}
#: The integer operations for each random word: Threefry's 20 rounds of add, rotate and xor, with
#: its key schedule.
_OPERATIONS_PER_DRAW = 110


class Tensor(NamedTuple):
    """The type of an array. `dtype` is NumPy's name or HLO's: "bfloat16" or "bf16"."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        """The number of its elements."""
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        """Its size without padding, rounded up to whole bytes."""
        return (self.size * bits(self.dtype) + 7) // 8


class Work(NamedTuple):
    """What one run of an operation does."""

    #: A multiply-add counts as 2. It is None if no rule gives it.
    flops: int | None
    #: The bytes read plus the bytes written.
    bytes: int


@functools.cache
def bits(dtype: str) -> int:
    """The width of one element. A type whose name has no number, such as "bool", takes a byte."""
    if dtype in ("token", "opaque", "float0"):
        return 0
    width = re.match(r"[a-z]+(\d+)", dtype)
    return int(width[1]) if width else 8


def kind_of(name: str) -> str:
    """The kind of an operation, such as "matmul" or "elementwise", or else "unknown"."""
    return _KIND_BY_NAME.get(name.replace("-", "_"), "unknown")


def work(
    name: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    terms: int | Fraction | None = None,
) -> Work:
    """What one run of an operation does, if it is fused with no other.

    Args:
        name: The operation's name in a jaxpr or in HLO.
        inputs: The types of its operands.
        outputs: The types of its results.
        terms: How many terms make up each output element, which shapes alone do not tell: the
            product of a dot's contracted sizes, a convolution's kernel size over its output
            features, a window's size, or the length of a sorted axis.
    """
    return Work(_flops(name, inputs, outputs, terms), _bytes(name, inputs, outputs))


def updates_of(name: str, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Those operands of a scatter or a `dynamic_update_slice` that it writes into its array."""
    if name.startswith("dynamic"):
        return inputs[1:2]
    # HLO's scatter takes n arrays, the indices, and n updates.
    return inputs[len(inputs) // 2 + 1 :]


def _flops(
    name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], terms: int | Fraction | None
) -> int | None:
    output_size = outputs[0].size if outputs else 0
    match kind_of(name):
        case "matmul" | "convolution":
            return None if terms is None else int(2 * output_size * terms)
        case "pairs":
            # Each pair has one dot product, and in the gradient one for each of its two fields.
            dots = 2 * inputs[0].size if name.endswith("gradient") else output_size
            return 2 * dots * inputs[-1].shape[-1]
        case "window":
            arrays = [*inputs[:2], *outputs]
            if output_size > 1:
                # A scalar operand is only the starting value.
                arrays = [array for array in arrays if array.shape]
            # Pooling and its gradient both have a window for each element of the smaller array.
            windows = min(array.size for array in arrays)
            return None if terms is None else int(windows * terms)
        case "elementwise" | "transcendental":
            return output_size
        case "reduction":
            return inputs[0].size
        case "sort":
            length = max(inputs[0].shape, default=1) if terms is None else int(terms)
            comparisons_per_element = max(length - 1, 0).bit_length()  # ceil(log2(length))
            return inputs[0].size * comparisons_per_element
        case "scatter":
            return 0 if name.startswith("dynamic") else updates_of(name, inputs)[0].size
        case "random":
            return _OPERATIONS_PER_DRAW * max(output.size for output in outputs)
        case "unknown":
            return None
    return 0


def _bytes(name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> int:
    kind = kind_of(name)
    if kind == "free":
        return 0
    input_bytes = sum(tensor.bytes for tensor in inputs)
    output_bytes = sum(tensor.bytes for tensor in outputs)
    if kind == "gather" or name == "slice":
        # Only the rows that are asked for are read, and then written.
        index_bytes = input_bytes - inputs[0].bytes
        return index_bytes + 2 * output_bytes
    if kind == "scatter":
        # It works in place, so of the array itself only the updated rows count. All but a plain
        # overwrite read them first, and HLO's name does not say which a scatter is.
        index_and_update_bytes = input_bytes - output_bytes
        row_bytes = sum(tensor.bytes for tensor in updates_of(name, inputs))
        passes = 1 if name.startswith("dynamic") else 2
        return index_and_update_bytes + passes * row_bytes
    return input_bytes + output_bytes
