"""A pytest plugin that repeats each call of `numpy.einsum` and `opt_einsum.contract` through
`einstream.einsum`, and compares. The tests that make the calls still get the original's answer.

It writes the number of calls and the mismatches to `shadow.json` in the working directory.
"""

import collections
import copy
import functools
import json
import os
import threading

import numpy as np

import einstream as es

NUMPY_EINSUM = np.einsum
NUMPY_LABELS = 52
# By how many roundings of the largest element two orders of summation may differ.
ROUNDINGS = 1024

calls = collections.Counter()
mismatches = []
state = threading.local()


def outcome(function, args, kwargs):
    """The result and the exception, of which one is None."""
    try:
        return function(*args, **kwargs), None
    except Exception as error:  # noqa: BLE001 - every refusal is compared.
        return None, error


def operand_positions(args):
    return range(1, len(args)) if isinstance(args[0], str) else range(0, len(args) - 1, 2)


def interleaved_labels(args):
    if not args or isinstance(args[0], str):
        return []
    terms = [term for term in args[1::2] if isinstance(term, (list, tuple))]
    return [label for term in terms for label in term if label is not Ellipsis]


def widened(original, args, kwargs, dtype):
    """What `original` gives for the same operands in `dtype`."""
    positions = operand_positions(args)
    args = [np.asarray(x, dtype) if i in positions else x for i, x in enumerate(args)]
    return np.asarray(original(*args, optimize=kwargs.get("optimize", False)))


def check_refusal(args, our_error, their_error):
    labels = interleaved_labels(args)
    if our_error is None:
        # On purpose: any integer is a label.
        is_past_limit = any(type(own) is int and not 0 <= own < NUMPY_LABELS for own in labels)
        assert is_past_limit, f"accepted, but the original raised {their_error!r}"
    elif their_error is None:
        raise AssertionError(f"raised {our_error!r}")
    else:
        is_refusal = isinstance(our_error, (ValueError, TypeError, type(their_error)))
        assert is_refusal, f"raised {our_error!r} for {their_error!r}"


def check_form(args, kwargs, ours, theirs):
    if kwargs.get("out") is not None:
        assert ours is kwargs["out"], "did not return out"
    elif np.ndim(theirs) > 0:
        assert isinstance(ours, np.ndarray), f"returned a {type(ours)}"
        # On purpose: never a view.
        arrays = [x for x in args if isinstance(x, np.ndarray)]
        assert not any(np.may_share_memory(ours, x) for x in arrays), "returned a view"
        if str(kwargs.get("order")).upper() in ("C", "F", "A"):
            for flag in ["C_CONTIGUOUS", "F_CONTIGUOUS"]:
                assert ours.flags[flag] >= theirs.flags[flag], f"is not {flag}"
    else:
        assert not isinstance(ours, np.ndarray), "returned an array for a scalar"


def check_values(original, args, kwargs, ours, theirs):
    is_type_free = kwargs.get("dtype") is None and kwargs.get("out") is None
    ours, expected = np.asarray(ours), np.asarray(theirs)
    kinds = {np.asarray(args[i]).dtype.kind for i in operand_positions(args)}
    if is_type_free and "O" in kinds:
        # Python's numbers have no type to compare, and its floats are rounded as float64.
        ours, expected = np.array(ours.tolist()), np.array(expected.tolist())
    elif is_type_free and kinds <= set("biu"):
        # On purpose: int64, where numpy wraps, ORs booleans, or takes uint64 and int64 to float64.
        exact = widened(original, args, kwargs, "int64")
        np.testing.assert_array_equal(exact.astype(expected.dtype), expected)
        expected = exact
    elif is_type_free and expected.dtype == np.float16:
        # On purpose: narrow floats are summed in f32, and rounded once.
        with np.errstate(over="ignore"):
            expected = widened(original, args, kwargs, "float32").astype("float16")
    assert ours.dtype == expected.dtype, f"gave {ours.dtype} for {expected.dtype}"
    assert ours.shape == expected.shape, f"gave shape {ours.shape} for {expected.shape}"
    if expected.dtype.kind in "fc":
        roundings = 1 if expected.dtype == np.float16 else ROUNDINGS
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        allowed = roundings * np.finfo(expected.dtype).eps * largest
        np.testing.assert_allclose(ours, expected, rtol=0, atol=float(allowed))
    else:
        np.testing.assert_array_equal(ours, expected)


def shadowed(name, original, translate):
    """`original`, whose keywords `translate` turns into those of `numpy.einsum`."""

    def compare(args, kwargs):
        # Together, so that an `out` which is an operand stays one.
        our_args, our_kwargs = copy.deepcopy((args, translate(kwargs)))
        ours, our_error = outcome(es.einsum, our_args, our_kwargs)
        theirs, their_error = outcome(original, args, kwargs)
        calls[name] += 1
        try:
            if our_error or their_error:
                check_refusal(args, our_error, their_error)
            else:
                check_form(our_args, our_kwargs, ours, theirs)
                check_values(original, args, kwargs, ours, theirs)
        except AssertionError as error:
            call = [f"{x.dtype}{x.shape}" if isinstance(x, np.ndarray) else repr(x) for x in args]
            call += [f"{key}={getattr(x, 'dtype', x)!r}" for key, x in kwargs.items()]
            test = os.environ.get("PYTEST_CURRENT_TEST", "").split("::")[-1]
            mismatches.append(f"{test}: {name}({', '.join(call)}): {' '.join(str(error).split())}")
        if their_error:
            raise their_error
        return theirs

    @functools.wraps(original)
    def wrapper(*args, **kwargs):
        if getattr(state, "is_comparing", False):
            return original(*args, **kwargs)
        state.is_comparing = True
        try:
            return compare(args, kwargs)
        finally:
            state.is_comparing = False

    return wrapper


def contract_keywords(kwargs):
    """Leaves out what only steers opt_einsum: its back ends, limits and path finders."""
    from opt_einsum import paths

    kept = {k: v for k, v in kwargs.items() if k not in ("use_blas", "backend", "memory_limit")}
    optimize = kept.get("optimize")
    if isinstance(optimize, (list, tuple)):
        kept["optimize"] = ["einsum_path", *optimize]
    elif callable(optimize) or optimize is None or optimize in paths._PATH_OPTIONS:
        kept["optimize"] = True
    return kept


def pytest_configure():
    np.einsum = shadowed("numpy.einsum", NUMPY_EINSUM, dict)
    # Only now, as it keeps the `numpy.einsum` that it finds; compiled expressions call that.
    import opt_einsum

    opt_einsum.contract = shadowed("opt_einsum.contract", opt_einsum.contract, contract_keywords)


def pytest_unconfigure():
    with open("shadow.json", "w") as file:
        json.dump({"calls": calls, "mismatches": mismatches}, file)
