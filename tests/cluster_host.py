"""Holds a Ray cluster of three nodes on loopback, each with a cache of its own. It obeys lines on stdin."""

import os
import sys

from ray.cluster_utils import Cluster

from tune_sr.backends.ray.private import contacting_nothing


def add_node(cluster, number, cpus):
    os.environ["TUNE_SR_CACHE"] = f"{sys.argv[1]}/cache_{number}"
    return cluster.add_node(num_cpus=cpus, object_store_memory=100 * 2**20, include_dashboard=False)


def main():
    os.environ["RAY_TMPDIR"] = sys.argv[1]
    cluster = Cluster()
    try:
        with contacting_nothing(sys.argv[1]):
            nodes = [add_node(cluster, number, cpus) for number, cpus in enumerate((0, 1, 1))]
        print(cluster.address, flush=True)
        for line in sys.stdin:
            if line.startswith("kill"):
                cluster.remove_node(
                    next(node for node in nodes if node.node_id.startswith(line.split()[1])),
                    allow_graceful=False,
                )
            else:
                nodes.append(add_node(cluster, len(nodes), 1))
            print("done", flush=True)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main()
