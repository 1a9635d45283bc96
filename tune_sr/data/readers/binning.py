"""Read the XML file in which the CaloChallenge describes a calorimeter's voxels.

Each particle has one `Layer` element for each layer, with the edges of its rings and its number of angular
bins. A shower lists the layers in that order, each angle after angle, and the rings of one angle outwards.
"""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from urllib.parse import urlsplit
from xml.etree import ElementTree

from tune_sr.data.readers import reading
from tune_sr.errors import InputError
from tune_sr.support.remote import is_url, open_url

_MOST_BYTES = 2**20


@dataclass(frozen=True)
class BinnedLayer:
    radii: tuple[float, ...]  # the edges of its rings, in mm
    angles: int  # equal bins from −π to π
    name: str = field(default="", compare=False)  # its id in the file

    @property
    def shape(self) -> tuple[int, int]:
        return self.angles, len(self.radii) - 1


Binning = tuple[BinnedLayer, ...]  # the layers that have voxels


def voxels_of(binning: Binning) -> int:
    return sum(math.prod(layer.shape) for layer in binning)


def is_binning(path: str) -> bool:
    return (urlsplit(path).path if is_url(path) else path).lower().endswith(".xml")


def read_binnings(path: str) -> list[Binning]:
    """Return the distinct binnings of the file's particles."""
    with reading(path), open_url(path) if is_url(path) else open(path, "rb") as file:
        content = file.read(_MOST_BYTES + 1)
    if len(content) > _MOST_BYTES:
        raise InputError(f"{path} is over 1 MB, too large for a CaloChallenge binning file. Leave it out.")
    try:
        root = ElementTree.fromstring(content)
    except (ElementTree.ParseError, LookupError, ValueError) as error:  # the last two are of its encoding
        raise InputError(f"{path} is not valid XML ({error}). Mend it, or copy it again.") from None
    particles = ([_layer(element, path) for element in parent.iterfind("{*}Layer")] for parent in root.iter())
    binnings = (tuple(layer for layer in layers if len(layer.radii) > 1) for layers in particles)
    if not (found := list(dict.fromkeys(filter(None, binnings)))):
        raise InputError(
            f"{path} describes no voxels. A CaloChallenge binning file has elements such as "
            '<Layer id="0" r_edges="0,5,10" n_bin_alpha="4"/>.'
        )
    return found


def _layer(element: ElementTree.Element, path: str) -> BinnedLayer:
    name, edges, angles = (element.get(key, "") for key in ("id", "r_edges", "n_bin_alpha"))
    where = f"{path}: layer {name!r:.40}"
    try:
        radii = tuple(map(float, edges.split(",")))
    except ValueError:
        radii = ()
    if not radii or radii[0] < 0 or not all(a < b for a, b in pairwise((*radii, math.inf))):
        raise InputError(f"{where} has r_edges={edges!r:.80}. Give rising radii from 0 up, such as 0,2.5,10.")
    count = int(angles) if angles.strip().isdecimal() and len(angles) < 20 else 0
    if not count and len(radii) > 1:
        raise InputError(
            f"{where} has n_bin_alpha={angles!r:.40}. Give its number of angular bins, from 1 up."
        )
    return BinnedLayer(radii, count, name)
