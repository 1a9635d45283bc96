"""Follow the external links and virtual data sets through which an HDF5 file refers to other files.

HDF5 reads a virtual data set whose source is missing as its fill value, and raises no error. So the sources
are checked here before anything is read.
"""

import os
from collections.abc import Iterator
from typing import Any

import h5py

_MOST_DEPTH = 16  # of virtual data sets whose sources are virtual too
_RESTORE = "Put that file back beside this one, or correct the link."
_REMOTE = "is kept in other files, which cannot be followed on a server. Copy them all to a local folder."


class BrokenLinkError(Exception):
    """A member's values cannot be reached. The message continues a sentence that starts with its name."""


def points_elsewhere(top: Any) -> bool:
    """Return whether a file has an external link, or a data set whose values are stored elsewhere."""

    def visit(name: bytes, link: Any) -> bool | None:
        is_hard = link.type == h5py.h5l.TYPE_HARD
        return link.type == h5py.h5l.TYPE_EXTERNAL or (is_hard and _is_stored_elsewhere(top[name])) or None

    return bool(top.id.links.visit(visit, info=True))


def _is_stored_elsewhere(item: Any) -> bool:
    return isinstance(item, h5py.Dataset) and bool(item.is_virtual or item.external)


def members(top: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each group's path and its members by name. A member out of reach is a `BrokenLinkError`."""
    is_cut_off = top.driver == "fileobj" and points_elsewhere(top)
    seen, waiting = {top}, [("", top)]
    while waiting:
        path, group = waiting.pop(0)
        items = {}
        for name in group:
            link = group.get(name, getlink=True)
            try:
                item = items[name] = _member(group, name, link, is_cut_off)
            except BrokenLinkError as error:
                items[name] = BrokenLinkError(str(error))  # without the traceback, which holds files open
                continue
            if isinstance(item, h5py.Group) and not isinstance(link, h5py.SoftLink) and item not in seen:
                seen.add(item)
                waiting.append((f"{path}/{name}".lstrip("/"), item))
        yield path, items


def _member(group: Any, name: str, link: Any, is_cut_off: bool) -> Any:
    """Return a member that can be read. With `is_cut_off`, HDF5 cannot reach any other file."""
    if is_cut_off and (not isinstance(link, h5py.HardLink) or _is_stored_elsewhere(group[name])):
        raise BrokenLinkError(_REMOTE)
    item = group.get(name)
    if item is None and isinstance(link, h5py.ExternalLink):
        raise BrokenLinkError(f"is a link to {link.path} in {link.filename}, which is missing. {_RESTORE}")
    if item is None:
        raise BrokenLinkError(f"is a link to {getattr(link, 'path', name)}, which is missing. {_RESTORE}")
    if isinstance(item, h5py.Dataset) and item.is_virtual:
        files_behind(item)
    return item


def files_behind(data_set: Any, depth: int = 0) -> set[str]:
    """Return the files that hold a data set's values. Raise `BrokenLinkError` if any values are missing."""
    holder = data_set.file.filename
    files = {holder, *(name for name, _, _ in data_set.external or [] if os.path.exists(name))}
    if not data_set.is_virtual:
        return files
    if depth > _MOST_DEPTH:
        raise BrokenLinkError("is a virtual data set that is among its own sources. Write it again.")
    mappings = data_set.virtual_sources()
    for mapping in mappings:
        path = _source_file(mapping.file_name, holder)
        where = f"is a virtual data set whose source {mapping.dset_name} in {mapping.file_name}"
        if path is None or not h5py.is_hdf5(path):
            raise BrokenLinkError(f"{where} is missing. {_RESTORE}")
        try:
            file = h5py.File(path, "r")
        except OSError as error:
            raise BrokenLinkError(f"{where} cannot be opened ({error}). {_RESTORE}") from None
        with file:
            source = file.get(mapping.dset_name)
            if not isinstance(source, h5py.Dataset):
                raise BrokenLinkError(f"{where} is missing. {_RESTORE}")
            if not _fits(mapping, source):
                raise BrokenLinkError(f"{where} has changed its shape, to {source.shape}. Write it again.")
            files |= {path, *files_behind(source, depth + 1)}
    _check_covered(data_set, [mapping.vspace for mapping in mappings])
    return files


def _source_file(name: str, holder: str) -> str | None:
    """Find a virtual data set's source in the places where HDF5 looks, and in the same order."""
    if name == ".":
        return holder
    name = name.replace("%%", "%")
    folder = os.path.dirname(os.path.abspath(holder))
    relative = os.path.basename(name) if os.path.isabs(name) else name
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", folder).split(os.pathsep)
    folders = [*filter(None, prefixes), folder, os.getcwd(), os.path.dirname(os.path.realpath(holder))]
    places = [name] * os.path.isabs(name) + [os.path.join(own, relative) for own in folders]
    return next((place for place in places if os.path.isfile(place)), None)


def _is_unlimited(space: Any) -> bool:
    """Return whether a selection grows with its source."""
    is_regular = space.get_select_type() == h5py.h5s.SEL_HYPERSLABS and space.is_regular_hyperslab()
    return is_regular and any(h5py.h5s.UNLIMITED in part for part in space.get_regular_hyperslab())


def _fits(mapping: Any, source: Any) -> bool:
    """Return whether the source still has all the values that the mapping takes from it."""
    if _is_unlimited(mapping.vspace):
        return True
    if mapping.src_space.get_select_type() == h5py.h5s.SEL_ALL:
        return source.size == mapping.vspace.get_select_npoints()
    _, last = mapping.src_space.get_select_bounds()
    return len(last) == source.ndim and all(n < size for n, size in zip(last, source.shape, strict=True))


def _check_covered(data_set: Any, selections: list[Any]) -> None:
    """Refuse events that no source fills. Gaps within an event, such as between sensors, may be meant."""
    if not data_set.shape or any(map(_is_unlimited, selections)):
        return
    covered = 0
    for first, last in sorted(selection.get_select_bounds() for selection in selections):
        if first[0] <= covered:
            covered = max(covered, last[0] + 1)
    if covered < len(data_set):
        raise BrokenLinkError(
            f"is a virtual data set without a source for entry {covered}. Write it again with all its parts."
        )
