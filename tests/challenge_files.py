"""Simulate hits, and bin them into files of the CaloChallenge's form."""

import h5py
import numpy as np

# Each layer has its id, its number of angular bins, and the edges of its rings.
UNEVEN = [
    (0, 1, [0, 5, 10, 30, 100]),
    (1, 6, [0, 2, 4, 7, 12, 30, 80]),
    (2, 6, [0, 1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 18, 22, 27, 33, 40, 50, 70, 100, 200]),
    (3, 1, [0]),
    (7, 1, [0, 10, 40, 300]),
    (8, 1, [0, 500]),
]
DEEP = [(number, 4, [0, 4.5, 9, 13.5]) for number in range(45)]


def with_voxels(layers):
    return [layer for layer in layers if len(layer[2]) > 1]


def xml_of(*particles):
    def line(name, angles, edges):
        return f'    <Layer id="{name}" r_edges="{",".join(map(str, edges))}" n_bin_alpha="{angles}"/>\n'

    bins = (
        f'  <Bin name="p">\n{"".join(line(*layer) for layer in layers)}  </Bin>\n' for layers in particles
    )
    return f"<Bins>\n{''.join(bins)}</Bins>\n"


def simulated_hits(events, layers, seed, centre=(0, 0), spots=300):
    """Return the incident energies, and each hit's layer, x, y and energy as (events, hits)."""
    generator, size = np.random.default_rng(seed), (events, spots)
    incident = 2.0 ** generator.integers(8, 16, (events, 1))
    shape = 0.3 * np.log2(incident) * generator.lognormal(0, 0.15, (events, 1))
    depth = generator.gamma(shape, 0.12, size)
    radius = generator.gamma(1.5, 1 + 12 * depth) * (1 + 5 * (generator.random(size) < 0.1))
    angle, axis = generator.uniform(-np.pi, np.pi, size), generator.normal(0, 1.5, (2, events, 1))
    x, y = (centre[n] + axis[n] + radius * part(angle) for n, part in enumerate((np.cos, np.sin)))
    return incident, (depth * layers).astype(int), x, y, generator.exponential(0.9 * incident / spots, size)


def voxels_of(layers, layer, x, y, energy):
    """The challenge's order: layer, then the angle from −π, then the ring."""
    event, found = np.indices(layer.shape)[0], []
    for number, (_, angles, edges) in enumerate(with_voxels(layers)):
        bins = [np.arange(len(layer) + 1), np.linspace(-np.pi, np.pi, angles + 1), edges]
        places = [values[layer == number] for values in (event, np.arctan2(y, x), np.hypot(x, y))]
        found.append(np.histogramdd(places, bins, weights=energy[layer == number])[0].reshape(len(layer), -1))
    return np.hstack(found)


def write_showers(path, layers, events, seed=0, **shower):
    incident, *hits = simulated_hits(events, len(with_voxels(layers)), seed, **shower)
    showers = voxels_of(layers, *hits)
    with h5py.File(path, "w") as file:
        file["incident_energies"], file["showers"] = incident, showers
    return incident, showers
