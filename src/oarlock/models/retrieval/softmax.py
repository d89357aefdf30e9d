"""A softmax over a table's rows, estimated from a sample of them."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from oarlock.embedding.kernels.bits import mix


def sampled_softmax(
    queries: Array,
    targets: Array,
    negatives: Array,
    *,
    target_ids: ArrayLike | None = None,
    negative_ids: ArrayLike | None = None,
    target_log_q: ArrayLike = 0.0,
    negative_log_q: ArrayLike = 0.0,
) -> Array:
    """Computes the cross-entropy of each query's target against negatives that all queries share.

    A logit is a dot product, less the log of the probability with which its item is sampled (Bengio
    and Senécal, 2008). A negative that is a query's own target is left out for that query.

    Args:
        queries: [..., dim], such as one vector for each position of each sequence.
        targets: The vector of each query's true item, of the same shape.
        negatives: [..., dim], with any other leading axes. Each row of a batch can so bring a few,
            and every query meets all of them. For negatives from the batch, pass `targets`.
        target_ids: The targets' ids, in their shape without `dim`. Without ids, a negative counts
            as the target if their vectors have the same bits, as two lookups of one row do.
        negative_ids: Likewise for the negatives.
        target_log_q: The log of the probability that a negative is each target. Leave it out, and
            `negative_log_q` too, if negatives are drawn uniformly.
        negative_log_q: The same for each negative. Infinity leaves a negative out.

    Returns:
        A float32 loss for each query, in the queries' shape without `dim`.

    Raises:
        ValueError: If the shapes do not agree, or only one kind of ids is given.

    Example:
        The second negative is the target itself, so there are two equal logits:

        >>> import jax.numpy as jnp
        >>> import oarlock as ol
        >>> one, two = jnp.ones((1, 4)), jnp.ones((2, 4))
        >>> loss = ol.sampled_softmax(one, one, two, target_ids=[7], negative_ids=[3, 7])
        >>> round(float(jnp.exp(loss[0])), 3)
        2.0
    """
    if target_ids is None and negative_ids is None:
        target_ids, negative_ids = _hashes(targets), _hashes(negatives)
    if target_ids is None or negative_ids is None:
        raise ValueError("sampled_softmax needs both target_ids and negative_ids, or neither.")
    target_ids, negative_ids = jnp.asarray(target_ids), jnp.asarray(negative_ids)
    dim = queries.shape[-1]
    for name, vectors, ids in (
        ("queries", queries, target_ids),
        ("targets", targets, target_ids),
        ("negatives", negatives, negative_ids),
    ):
        if vectors.shape != (*ids.shape, dim):
            raise ValueError(
                f"sampled_softmax: {name} must have the shape {(*ids.shape, dim)}, for ids of "
                f"shape {ids.shape}, but have {vectors.shape}."
            )
    true_logits = (queries * targets).sum(-1, dtype=jnp.float32) - jnp.asarray(target_log_q)
    logits = jnp.matmul(
        queries.reshape(-1, dim), negatives.reshape(-1, dim).T, preferred_element_type=jnp.float32
    )
    logits -= jnp.broadcast_to(jnp.asarray(negative_log_q), negative_ids.shape).reshape(1, -1)
    logits = jnp.where(target_ids.reshape(-1, 1) == negative_ids.reshape(1, -1), -jnp.inf, logits)
    true_logits = true_logits.ravel()
    largest = jax.lax.stop_gradient(jnp.maximum(logits.max(1), true_logits))
    total = jnp.exp(logits - largest[:, None]).sum(1) + jnp.exp(true_logits - largest)
    return (jnp.log(total) + largest - true_logits).reshape(target_ids.shape)


def _hashes(vectors: Array) -> Array:
    """A uint32 for each vector, which depends on all of its bits."""
    bits = jax.lax.bitcast_convert_type(jnp.asarray(vectors, jnp.float32), jnp.uint32)
    columns = jax.lax.broadcasted_iota(jnp.uint32, bits.shape, bits.ndim - 1)
    return mix(bits ^ mix(columns)).sum(-1, dtype=jnp.uint32)
