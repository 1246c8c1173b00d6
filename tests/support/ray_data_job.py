"""Run by test_ray.py: 100,000 rows through a cluster of two nodes, with one worker killed midway."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import ray
from helpers import make_model, node
from ray.cluster_utils import Cluster

import kilnrt
import kilnrt.ray

ROWS = 100_000
FOLDER = Path(sys.argv[1])


class Doomed(kilnrt.ray.Predictor):
    """The first worker to meet the middle row dies."""

    def __call__(self, batch):
        if ROWS // 2 in batch["id"] and not (FOLDER / "killed").exists():
            (FOLDER / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__call__(batch) | {"node": np.full(len(batch["id"]), ray.get_runtime_context().get_node_id())}


def features(ids):
    return (ids[:, None] % np.array([7, 11, 13, 1009])).astype(np.float32)


weights = np.arange(8, dtype=np.float32).reshape(4, 2)
model = make_model([node("MatMul", "x w")], {"x": ["n", 4]}, constants={"w": weights})
kilnrt.build(model, shapes={"x": ((8, 4), (64, 4), (300, 4))}).save(FOLDER / "engine")

cluster = Cluster()
try:
    for _ in range(2):
        cluster.add_node(num_cpus=2, include_dashboard=False, object_store_memory=200 << 20, resources={"slot": 1})
    ray.init(cluster.address)
    dataset = ray.data.range(ROWS, override_num_blocks=50).map_batches(lambda b: b | {"features": features(b["id"])})
    arguments = (FOLDER / "engine", {"x": "features"})
    pool = {"compute": ray.data.ActorPoolStrategy(size=2), "num_cpus": 1, "resources": {"slot": 1}}
    result = dataset.map_batches(Doomed, fn_constructor_args=arguments, batch_size=1000, **pool).take_batch(2 * ROWS)
    assert (FOLDER / "killed").exists()
    assert len(set(result["node"])) == 2
    np.testing.assert_array_equal(np.sort(result["id"]), np.arange(ROWS))
    np.testing.assert_array_equal(result["y"], features(result["id"]) @ weights)

    few = kilnrt.ray.predict(dataset.limit(3), *arguments).take_batch()
    np.testing.assert_array_equal(few["y"], features(few["id"]) @ weights)
finally:
    ray.shutdown()
    cluster.shutdown()
