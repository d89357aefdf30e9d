"""Follows each NaN and infinity back to where it began, by origin tracking in shadow arrays.

Every floating-point array gets a shadow of uint32 *causes*. A finite element has UNMARKED, the
greatest uint32. Any other element inherits the least cause among the elements that it was computed
from. If those were all finite it gets a new cause, the *stamp* that says at which site, at what
time and on which shard it was made. So a cause ends where its element is dropped or becomes
finite, and the least cause in the program's results is the earliest one that did harm.

Two flags above the stamp decide which cause wins where several meet:

    bit 31      The element is an infinity. A NaN wins, since it needs no help from an infinity.
    bit 30      It began as what looks like a mask: a constant infinity, or an argument's -inf.
    bits 0-29   The stamp.

A table is too large for a shadow. It has one scalar cause, for whatever was written to it.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from oarlock._compat import elements
from oarlock._compat.elements import UNMARKED
from oarlock._compat.jaxprs import RuntimeValue
from oarlock.tracer._analysis import Analysis
from oarlock.tracer._graph import Op, Value
from oarlock.tracer._interpreter import Activation, Shadowed
from oarlock.tracer._records import Event, OperandSummary, Record
from oarlock.tracer._sites import ELSEWHERE, STAMP_BITS, Site, Sites
from oarlock.tracer._statistics import as_real

_IS_INFINITY = np.uint32(1 << 31)
_IS_MASK = np.uint32(1 << 30)


class CauseTracker:
    """Computes the shadows for one run of a program.

    Args:
        analysis: The program's graph and its analyses.
        sites: The program's sites.
        watched: The sites to set a watchpoint on. Each records an `Event` when a cause first begins
            there.
        focus: A stamp of the only watched site. Causes that begin with this stamp are then the flat
            positions of their elements, and all others are ELSEWHERE. So the least cause in the
            results says which element did the harm.
        nans_only: Whether to look for the first NaN alone. A NaN that is computed from infinities
            then begins a new cause, and infinities in the results are ignored.
    """

    def __init__(
        self,
        analysis: Analysis,
        sites: Sites,
        watched: Sequence[Site] = (),
        focus: Array | None = None,
        nans_only: Array | bool = False,
    ) -> None:
        self._analysis = analysis
        self._sites = sites
        self._watched = set(watched)
        self._focus = focus
        self._nans_only = nans_only

    def of_input(self, value: Value, array: ArrayLike, activation: Activation) -> Array | None:
        """Returns the causes in an argument or a constant, or None if it can have none."""
        site = Site("argument" if value.is_argument else "constant", value)
        if site not in self._sites.numbers:
            return None
        array = jnp.asarray(array)
        causes = self._resolve(site, array, None, [], activation)
        is_mask = array == -jnp.inf if value.is_argument else jnp.isinf(array)
        return jnp.where(is_mask, causes | _IS_MASK, causes)

    def materialize(self, value: Value, content: Shadowed) -> ArrayLike | None:
        """Returns a value's causes in a shape that depends only on the value, as a loop needs."""
        if value in self._analysis.tables:
            return _least_cause([content.causes])
        if value.is_reference:
            return content.causes
        if value.is_inexact:
            return elements.broadcast_marks(content.causes, content.array)
        return None

    def by_element(
        self, op: Op, operands: list[Shadowed], results: list[RuntimeValue], activation: Activation
    ) -> list[Array | None]:
        """Returns the causes in the results of an operation that involves no table."""
        arrays = [operand.array for operand in operands]

        def resolve(value: Value, result: Array, inherited: Array | None) -> Array:
            return self._resolve(Site("made", value), result, inherited, arrays, activation)

        if op.primitive in elements.REFERENCES:
            shadows = [operand.causes for operand in operands]
            passed = elements.propagate_through_reference(op.equation, arrays, shadows)
            return [
                resolve(value, result, passed) if value.is_inexact else passed
                for value, result in zip(op.outputs, results, strict=True)
            ]

        shadows = self._operand_causes(op, operands)
        inherited = elements.propagate(op.equation, arrays, results, shadows)
        # Moving elements makes no new causes. ppermute is the exception, because it gives zeros to
        # a shard that receives nothing, and a zero in a shadow would be taken for a cause.
        only_moves = op.primitive in elements.MOVES and op.primitive != "ppermute"
        found: list[Array | None] = []
        for value, result, causes in zip(op.outputs, results, inherited, strict=True):
            if not value.is_inexact:
                found.append(None)
            elif only_moves:
                found.append(causes)
            else:
                found.append(resolve(value, result, causes))
        return found

    def by_array(
        self,
        op: Op,
        operands: list[Shadowed],
        results: list[RuntimeValue],
        wrote_non_finite: Array | None,
        activation: Activation,
    ) -> list[Array | None]:
        """Returns the causes in an operation's results, as if each came from all of its operands.

        This is the rule for operations on tables, and the fallback for any other.

        Args:
            op: The operation.
            operands: Its operands.
            results: Its results.
            wrote_non_finite: Whether it wrote a NaN or an infinity to a table, or None if it writes
                to none.
            activation: The run of the body that it lies in.
        """
        tables = self._analysis.tables
        pairs = list(zip(op.inputs, operands, strict=True))
        stored = _least_cause([x.causes for value, x in pairs if value in tables])
        passed = _least_cause([x.causes for v, x in pairs if v not in tables and v.is_array])
        arrays = [None if value in tables else x.array for value, x in pairs]

        def of_table(table: Value) -> Array:
            if wrote_non_finite is None:
                return jnp.minimum(stored, passed)
            is_new = wrote_non_finite & (passed == UNMARKED)
            new = self._begin(Site("made", table), is_new, None, arrays, activation)
            written = jnp.where(is_new, new, passed)
            # In a loop of exchanges, another shard may have written what this one passed.
            may_be_written = wrote_non_finite | bool(op.bodies)
            return jnp.minimum(stored, jnp.where(may_be_written, written, UNMARKED))

        def of_floats(value: Value, result: Array) -> Array:
            inherited = jnp.minimum(stored, passed)
            made = Site("made", value)
            read = Site("table", value)
            if read not in self._sites.numbers:
                return self._resolve(made, result, inherited, arrays, activation)
            # A NaN in what was read comes from the table's row, unless a gather filled it in.
            is_filled_in = elements.gathers_out_of_bounds(op.equation, arrays)
            if is_filled_in is None:
                return self._resolve(read, result, inherited, [], activation)
            if_filled_in = self._resolve(made, result, inherited, arrays, activation)
            if_read = self._resolve(read, result, inherited, [], activation)
            return jnp.where(is_filled_in, if_filled_in, if_read)

        found: list[Array | None] = []
        for value, result in zip(op.outputs, results, strict=True):
            if value in tables:
                found.append(of_table(value))
            elif value.is_inexact:
                found.append(of_floats(value, result))
            else:
                found.append(None)
        return found

    def earliest(self, value: Value, result: Shadowed) -> ArrayLike:
        """Returns the least cause in one of the program's results, or UNMARKED if it has none."""
        causes = result.causes
        if causes is None:
            return UNMARKED
        is_bad = causes != UNMARKED
        is_nan = causes & _IS_INFINITY == 0
        # An infinity in an argument that is only handed back, such as a mask, does no harm.
        ignores_infinities = self._nans_only | value.is_argument
        is_bad &= is_nan | jnp.logical_not(ignores_infinities)
        return jnp.min(jnp.where(is_bad, causes & ~_IS_INFINITY, UNMARKED), initial=UNMARKED)

    def _operand_causes(self, op: Op, operands: list[Shadowed]) -> list[Array | None]:
        """Returns the operands' causes, ranked as they should compete in this operation."""
        shadows = [
            None if value.is_reference else operand.causes
            for value, operand in zip(op.inputs, operands, strict=True)
        ]
        tolerates_infinity = self._analysis.intolerant_of_infinity.isdisjoint(op.outputs)
        if tolerates_infinity or op.primitive in elements.MOVES:
            return shadows
        # Here an infinity does as much harm as a NaN. Clearing its flag lets the earlier one win.
        kept_bits = jnp.where(self._nans_only, UNMARKED, ~_IS_INFINITY)
        return [
            None if causes is None else jnp.where(causes == UNMARKED, causes, causes & kept_bits)
            for causes in shadows
        ]

    def _resolve(
        self,
        site: Site,
        array: Array,
        inherited: ArrayLike | None,
        operands: list[RuntimeValue],
        activation: Activation,
    ) -> Array:
        """Returns an array's causes: none where it is finite, and otherwise inherited or new."""
        causes: RuntimeValue = UNMARKED if inherited is None else inherited
        is_nan = jnp.isnan(array)
        is_finite = jnp.isfinite(array)
        is_new = (causes == UNMARKED) | (self._nans_only & is_nan & (causes >= _IS_INFINITY))
        new = self._begin(site, is_new & ~is_finite, array, operands, activation)
        causes = jnp.where(is_new, new, causes)
        flagged = jnp.where(is_nan, causes & STAMP_BITS, causes | _IS_INFINITY)
        return jnp.where(is_finite, UNMARKED, flagged)

    def _begin(
        self,
        site: Site,
        is_new: Array,
        array: Array | None,
        operands: list[RuntimeValue],
        activation: Activation,
    ) -> ArrayLike:
        """Returns the cause for what goes bad at a site, and records an event if it is watched.

        Args:
            site: The site.
            is_new: Which elements go bad here. It is a scalar for a table.
            array: The site's array, or None for a table.
            operands: The arrays that it was computed from, if the event should describe them.
            activation: The run of the body that the site lies in.
        """
        if site not in self._watched:
            return self._sites.encode(site, activation) if self._focus is None else ELSEWHERE

        stamp = self._sites.encode(site, activation)
        is_wanted = True if self._focus is None else stamp == self._focus
        event = Event(
            stamp=stamp,
            iterations=activation.iterations,
            sample=None if array is None else _sample(array, is_new),
            operands=_summarize_operands(site, operands),
            array=None if self._focus is None else array,
        )
        number = self._sites.numbers[site]
        activation.records.events[number] = Record(is_wanted & jnp.any(is_new), event)
        if self._focus is None:
            return stamp
        positions = jnp.arange(is_new.size, dtype=jnp.uint32).reshape(is_new.shape)
        elsewhere = elements.broadcast_marks(ELSEWHERE, is_new)
        return jnp.where(is_wanted, jnp.minimum(positions, elsewhere), elsewhere)


def _least_cause(shadows: Sequence[Array | None]) -> Array | np.uint32:
    least = elements.least_mark(shadows)
    return UNMARKED if least is None else least


def _sample(array: Array, is_new: Array) -> Array:
    """Returns a NaN or an infinity that the selected elements hold, by adding them up."""
    x = as_real(array)
    # The sum of +inf and -inf would be a NaN that the array does not hold.
    x = jnp.where(jnp.any(is_new & (x == jnp.inf)) & (x == -jnp.inf), 0, x)
    return jnp.sum(jnp.where(is_new, x, 0))


def _summarize_operands(site: Site, arrays: list[RuntimeValue]) -> list[OperandSummary | None]:
    op = site.value.producer
    if op is None or not arrays:
        return []
    return [
        _summarize(array) if array is not None and value.is_numeric else None
        for value, array in zip(op.inputs, arrays, strict=True)
    ]


def _summarize(array: ArrayLike) -> OperandSummary:
    x = as_real(array)
    is_finite = jnp.isfinite(x)
    return OperandSummary(
        min=jnp.min(x, initial=jnp.inf, where=is_finite),
        max=jnp.max(x, initial=-jnp.inf, where=is_finite),
        nans=jnp.isnan(x).sum(),
        infs=jnp.isinf(x).sum(),
        zeros=(x == 0).sum(),
    )
