"""A whole search with pruning rounds, from an empty cache to the report, beside peer_search.py."""

import json
import os
import sys
import tempfile
from pathlib import Path

from common import PAIRS, SEARCH, show, timed, write_space

import tune_sr

SPACE = {
    "data": PAIRS,
    "model": {"name": "shares", "width": 64},
    "training": {"epochs": 5, "lr": {"loguniform": [3e-3, 3e-2]}},
    "search": {"trials": 2},
    "pruning": {"sparsity": [0.75, 0.875], "method": "global", "trials": 2, "training": {"epochs": 3}},
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        path = write_space(Path(name, "space.yaml"), SPACE)
        ours, _ = timed(
            [*SEARCH, path, "--out", f"{name}/run"], env=os.environ | {"TUNE_SR_CACHE": f"{name}/cache"}
        )
        theirs, printed = timed([sys.executable, Path(__file__).with_name("peer_search.py"), path])
        rounds = tune_sr.load(f"{name}/run").rounds
        show(rounds[["sparsity", "val_misplaced_energy"]].assign(peer=json.loads(printed.splitlines()[-1])))
        print(f"tune_sr {ours:.0f} s, peer {theirs:.0f} s: {theirs / ours:.1f} times sooner")
