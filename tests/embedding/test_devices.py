import jax

import oarlock as ol


def test_a_mesh_of_one_device_holds_the_state(backend, kernels):
    device = backend.devices[-1]
    feature = ol.Feature(ol.Table("t", 3, 1, ol.optim.SGD(1.0)))
    embedding = ol.Embedding(feature, jax.sharding.Mesh([device], "x"), kernels=kernels)
    state = embedding.init(jax.random.key(0), weights={"t": [[1], [2], [3]]})
    ids = embedding.prepare([1])
    state = embedding.update(state, ids, embedding.lookup(state, ids))
    assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(state))
    assert embedding.weights(state, "t").tolist() == [[1], [0], [3]]
