"""xarray's datasets, with variables that the engine reads and computes.

Install `einstream[xarray]`. The budget is that of `einstream.config`.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray

from einstream import _chunk_manager, _native, _served, _sources, _streamed  # noqa: F401  (the first keeps flox away)
from einstream._array import Array
from einstream._arrays import engine_name
from einstream._errors import Error, KindError, warn_of_detour
from einstream._native import Node
from einstream._sources import Place

__all__ = ["open_dataset"]


def open_dataset(
    source: Any,
    *,
    concat_dim: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> Any:
    """A `Dataset` whose numeric variables are lazy `einstream.Array`s.

    `source` is a path, a pattern such as `"sst_*.nc"`, or a list of paths. Several files are put in
    the order of their coordinates; or, with `concat_dim`, joined along that dimension in natural
    order. A path may be a URL, which is reached with `storage_options`, as in `einstream.open`.
    Other keywords are those of `xarray.open_dataset`, which reads the metadata.
    """
    if keywords.get("chunks") is not None:
        raise KindError("open_dataset takes no chunks: the planner chooses its own tiles")
    given = source if isinstance(source, (list, tuple)) else [source]
    places = [place for item in given for place in _places(item, storage_options)]
    datasets = [_open_one(place, len(places) > 1, keywords) for place in places]
    if len(datasets) == 1 and concat_dim is None:
        return datasets[0]
    rules = {
        "coords": "different",
        "compat": "equals",
        "join": "exact",
        "combine_attrs": "override",
    }
    if concat_dim is None:
        combined = xarray.combine_by_coords(datasets, data_vars="minimal", **rules)
    else:
        data_vars = "minimal" if concat_dim in datasets[0].dims else "all"
        combined = xarray.concat(datasets, concat_dim, data_vars=data_vars, **rules)
    combined.set_close(functools.partial(_close, datasets))
    return combined


def _close(datasets: list[Any]) -> None:
    for dataset in datasets:
        dataset.close()


def _places(source: Any, storage_options: Mapping[str, Any] | None) -> list[Place]:
    if not isinstance(source, (str, os.PathLike)):
        raise KindError(f"open_dataset takes paths and patterns, not a {type(source).__name__}")
    text = os.path.expanduser(source)
    if os.path.exists(text):
        return [Place(text, None)]
    pattern = _sources.reached(Place(text, None), storage_options)
    if _sources.is_url(pattern) and not any(sign in pattern.path for sign in "*?["):
        return [pattern]
    paths = _native.matching_paths((pattern.path, None, pattern.options))
    return [Place(path, None, pattern.options) for path in paths]


def _open_one(place: Place, is_one_of_many: bool, keywords: dict[str, Any]) -> Any:
    if _sources.is_url(place):
        source, usual = _served.for_xarray(place)
    elif os.path.isdir(place):
        # The engine reads each array's own metadata, and on a local disk that is quick.
        source, usual = place.path, {"engine": "zarr", "consolidated": False}
    else:
        source, usual = place.path, {}
    dataset = xarray.open_dataset(source, **{**usual, **keywords})
    group = (keywords.get("group") or "").strip("/")
    for name in dataset.data_vars:
        variable = dataset.variables[name]
        if engine_name(variable.dtype) is None or variable.ndim == 0 or variable.size == 0:
            continue
        try:
            location = (place.path, f"{group}/{name}" if group else str(name), place.options)
            stored = Node.open_shelved(location) if is_one_of_many else Node.open(location, True)
            variable.data = _decoded(Array(stored), variable)
        except Error as error:
            warn_of_detour(f"{name} is read through xarray, which is slower: {error}")
            variable.data = Array(_streamed.from_lazy_xarray(variable.copy(deep=False)))
    return dataset


def _decoded(stored: Array, variable: Any) -> Any:
    """The stored numbers as xarray decodes them. Its `encoding` says what it would apply."""
    encoding = variable.encoding
    values: Any = stored
    markers = [encoding.get(key) for key in ("_FillValue", "missing_value")]
    gaps = {gap for marker in markers if marker is not None for gap in np.ravel(marker)}
    if str(encoding.get("_Unsigned")).lower() in ("true", "false") and stored.dtype.kind in "iu":
        kind = "u" if str(encoding["_Unsigned"]).lower() == "true" else "i"
        values = values.astype(f"{kind}{stored.itemsize}")
        gaps = {np.asarray(gap).astype(values.dtype)[()] for gap in gaps}
    values = values.astype(variable.dtype)
    if variable.dtype.kind in "fc":
        for gap in gaps:
            if not np.isnan(gap):
                values = np.where(values == gap, np.nan, values)
    for key, ufunc in (("scale_factor", np.multiply), ("add_offset", np.add)):
        if encoding.get(key) is not None:
            values = ufunc(values, np.asarray(encoding[key]).reshape(())).astype(variable.dtype)
    return values
