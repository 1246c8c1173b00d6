"""Run by test_ray.py: holds a cluster until its input ends, and answers each line of that."""

import json
import sys

import ray
from ray import serve


@serve.deployment(ray_actor_options={"num_cpus": 0})
def other():
    return "other"


address = ray.init("local", num_cpus=4, include_dashboard=False, object_store_memory=200 << 20)["gcs_address"]
try:
    for line in sys.stdin:
        if line == "deploy\n":
            serve.run(other.bind(), name="other")
        print("answer", json.dumps(address if line == "address\n" else list(serve.status().applications)), flush=True)
finally:
    ray.shutdown()
