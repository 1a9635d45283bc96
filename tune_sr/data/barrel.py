"""For `init`: a window around the showers in a collection of hits with positions, as EDM4hep stores them."""

import numpy as np

from tune_sr.data.hit_lists import HitList
from tune_sr.data.readers.base import Tree
from tune_sr.data.select import Request
from tune_sr.data.span import Span
from tune_sr.data.table_roles import first_values
from tune_sr.spec.data import Hits, Source
from tune_sr.support.json_values import Json

_LAYERS, _CELLS = 4, 32
_CONTAINED = 0.99  # of the energy, along each axis
_EVENTS = 500


def collections(tree: Tree) -> list[str]:
    """The one with the most energy comes first."""
    found = []
    for name, column in tree.columns.items():
        stem = name.removesuffix(".energy")
        has_position = all(tree.named(f"{stem}.position.{axis}") for axis in "xyz")
        if stem != name and column.shape == (None,) and has_position:
            found.append((-float(np.sum(getattr(first_values(tree, name), "values", 0))), stem))
    return [stem for energy, stem in sorted(found) if energy < 0]


def window(tree: Tree, collection: str, path: str) -> Json:
    """The value of a source's `hits`."""
    hits: Json = {
        "value": f"{collection}.energy",
        "position": f"{collection}.position",
        "coordinates": ["r", "eta", "phi"],
        "centre": ["eta", "phi"],
    }
    unbinned = Hits(**hits, edges=[[0, 1]] * 3)
    request = Request(Source(files=[path], hits=unbinned), "features", "data.inputs")
    events = np.ones(min(_EVENTS, tree.entries(hits["value"])), bool)
    listed = HitList(Span(tree, request, path, 0, events), unbinned)
    radii = listed.coordinate("r")
    edges = [{"low": float(np.floor(radii.min())), "high": float(np.floor(radii.max()) + 1), "bins": _LAYERS}]
    for name in hits["centre"]:
        distances = np.nan_to_num(np.abs(listed.coordinate(name)))
        reach = np.quantile(distances, _CONTAINED, weights=np.abs(listed.energies), method="inverted_cdf")
        reach = float(f"{max(1.1 * reach, 1e-3):.2g}")
        edges.append({"low": -reach, "high": reach, "bins": _CELLS})
    return hits | {"edges": edges, "outside": "drop"}
