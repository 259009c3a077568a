"""The package's names and arguments are those on record."""

import inspect

import einstream as es
import einstream.xarray
from einstream._keywords import Keywords
from snapshot import check_surface

# Their constructors are private.
MADE_BY_FUNCTIONS = ("Array", "Plan", "QuantizedTensor", "Tensor")


def parameters(name, function):
    """A line each, so that a new keyword changes no old line."""
    for at, own in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if own.kind in (own.KEYWORD_ONLY, own.VAR_KEYWORD) else at
        yield f"{name}({place}: {own.replace(annotation=own.empty)})"


def test_names_and_arguments():
    entries = [f"**keywords: {name}" for name in Keywords.__annotations__]
    for name in es.__all__:
        public = getattr(es, name)
        members = {name: public}
        if inspect.isclass(public):
            ours = [own for own in public.__mro__[::-1] if own.__module__.startswith("einstream")]
            attributes = dict.fromkeys(inspect.get_annotations(public))
            for base in ours:
                attributes |= vars(base)
            for key, own in attributes.items():
                is_operator = (
                    key.startswith("__") and inspect.isfunction(own) and "annotate" not in key
                )
                is_hidden = key == "__init__" and name in MADE_BY_FUNCTIONS
                if not key.startswith("_") or (is_operator and not is_hidden):
                    members[f"{name}.{key}"] = own
        entries += members
        for key, own in members.items():
            if inspect.isfunction(own) and (key.endswith("__init__") or not key.endswith("__")):
                entries += parameters(key, own)
    for name in einstream.xarray.__all__:
        entries += [
            f"xarray.{name}",
            *parameters(f"xarray.{name}", getattr(einstream.xarray, name)),
        ]
    check_surface("python", entries)
