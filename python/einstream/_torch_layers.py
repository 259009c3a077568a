"""PyTorch models whose linear layers have quantized weights."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

import einstream
from einstream import _native
from einstream._errors import InputError, KindError, RequestError
from einstream._quantize import Calibrator
from einstream._quantized import QuantizedTensor, _from_bytes

Model = TypeVar("Model", bound=torch.nn.Module)

_MAGIC = b"\x89ESQUANT"

# From this size on, a layer is in int8. Under it, the kernels take `rotated` up to the second.
_INT8_BITS = 8
_MAX_ROTATED_BITS = 7

# A layer with fewer weights stays in int8. Its scales would leave few bits for its codes, and little is saved.
_MIN_WEIGHTS = 4096

# `rotated` fills rows up to a multiple of 32, which may waste at most this share of them.
_MAX_PADDING = 1 / 8

# The layers that are calibrated in one pass over the batches get this share of the budget.
_CALIBRATION_SHARE = 1 / 4


class _Product(torch.autograd.Function):  # type: ignore[misc,unused-ignore]
    @staticmethod
    def forward(context: Any, inputs: Any, layer: QuantizedLinear) -> Any:
        context.codes = layer.codes
        return layer._multiply(inputs.detach())

    @staticmethod
    def backward(context: Any, cotangent: Any) -> tuple[Any, None]:
        gradient = einstream.einsum(
            "...n,nk->...k", cotangent.detach().float().numpy(), context.codes
        )
        return torch.from_numpy(gradient).to(cotangent.dtype), None


class QuantizedLinear(torch.nn.Module):  # type: ignore[misc,unused-ignore]
    """A linear layer on the processor whose weights, `codes`, have a row for each output.

    Its arithmetic is `float32`, or with `precision="int8"` that of `einsum`. Gradients flow through
    it to its input; it is not trained. In a `state_dict`, its weight is the bytes of its codes.
    """

    # Whether it stands for a layer whose weights have a column for each output, and stores them so.
    _is_transposed = False
    _typed: Any

    def __init__(
        self, codes: QuantizedTensor, bias: Any = None, precision: str | None = "int8"
    ) -> None:
        super().__init__()
        if precision not in (None, "int8"):
            raise RequestError(f"a layer's precision is 'int8' or None, not {precision!r}")
        self.codes = codes
        self.precision = precision
        self.out_features, self.in_features = codes.shape
        # It holds nothing, but `half()` and its kin give it the type that the weights would have.
        self.register_buffer("_typed", torch.empty(0), persistent=False)
        self.register_buffer("bias", None if bias is None else bias.detach().clone())

    @property
    def weight(self) -> Any:
        """The weights as floats, for code that reads them. They are decoded each time."""
        return torch.from_numpy(self._oriented(self.codes).dequantize("float32")).to(self._typed)

    def _oriented(self, codes: QuantizedTensor) -> QuantizedTensor:
        return codes.T.load() if self._is_transposed else codes

    @classmethod
    def _like(cls, layer: Any, codes: QuantizedTensor, precision: str | None) -> QuantizedLinear:
        replacement = cls(codes, layer.bias, precision)
        replacement._is_transposed = _is_transposed(layer)
        replacement._typed = torch.empty(0, dtype=layer.weight.dtype)
        # The very dictionaries, so that each hook's handle can still remove it.
        for name, hooks in vars(layer).items():
            if "_hook" in name:
                setattr(replacement, name, hooks)
        return replacement

    def forward(self, input: Any) -> Any:
        if input.requires_grad:
            return _Product.apply(input, self)  # type: ignore[no-untyped-call,unused-ignore]
        return self._multiply(input)

    def _multiply(self, inputs: Any) -> Any:
        is_single = inputs.dtype is torch.float32
        rows = (inputs if is_single else inputs.float()).numpy()
        # A module finds its buffers by a slow detour.
        bias: Any = self._buffers["bias"]
        if bias is not None:
            bias = bias.float().numpy()
        is_rounded = self.precision is not None
        rows = np.ascontiguousarray(rows)
        result = _native.linear_layer(rows, self.codes._node, 1, bias, is_rounded, None)
        if result is None:
            if inputs.shape[-1:] != (self.in_features,):
                shape = tuple(inputs.shape)
                raise RequestError(f"the layer takes {self.in_features} features, not {shape}")
            result = einstream.einsum("...k,nk->...n", rows, self.codes, precision=self.precision)
            result = result if bias is None else result + bias
        outputs = torch.from_numpy(result)
        return outputs if is_single else outputs.to(inputs.dtype)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, format={self.codes.format}, bits={self.codes.bits_per_element:.2f}"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        stored = bytearray(self._oriented(self.codes)._codes.to_bytes())
        destination[prefix + "weight"] = torch.frombuffer(stored, dtype=torch.uint8)
        super()._save_to_state_dict(destination, prefix, keep_vars)  # type: ignore[no-untyped-call,unused-ignore]

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        key = prefix + "weight"
        codes = _codes_in(state_dict.get(key))
        if key not in state_dict:
            missing_keys.append(key)
        elif codes is None or self._oriented(codes).shape != self.codes.shape:
            error_msgs.append(f"{key} is not a quantized matrix of shape {self.codes.shape}")
        else:
            self.codes = self._oriented(codes)
        others = {name: value for name, value in state_dict.items() if name != key}
        super()._load_from_state_dict(  # type: ignore[no-untyped-call,unused-ignore]
            others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def _codes_in(stored: Any) -> QuantizedTensor | None:
    """The quantized tensor whose bytes `stored` is, if it is one's."""
    is_bytes = torch.is_tensor(stored) and stored.dtype is torch.uint8 and stored.ndim == 1
    if not is_bytes or stored[: len(_MAGIC)].numpy().tobytes() != _MAGIC:
        return None
    return _from_bytes(stored.numpy().tobytes())


def _is_transposed(layer: Any) -> bool:
    """Whether it is the linear layer of GPT-2 and its kin, whose weights have a column for each output."""
    return type(layer).__name__ == "Conv1D" and type(layer).__module__.startswith("transformers.")


def _is_linear(layer: Any) -> bool:
    # A subclass may do more than multiply, or be used only for its weights. And where a hook
    # computes the weights, as in pruning, they are no parameter.
    is_plain = type(layer) is torch.nn.Linear or _is_transposed(layer)
    return is_plain and "weight" in layer._parameters


def _matrix_of(layer: Any) -> Any:
    weight = layer.weight.detach()
    return weight.T if _is_transposed(layer) else weight


def _swap(model: Any, replacements: Mapping[Any, Any]) -> Any:
    """Replaces modules wherever they are, and returns the model."""
    for parent in list(model.modules()):
        for name, child in list(parent._modules.items()):
            if child in replacements:
                setattr(parent, name, replacements[child].train(child.training))
    return replacements.get(model, model)


def _calibrate(
    model: Any, layers: list[Any], names: dict[Any, str], batches: list[Any]
) -> dict[Any, Calibrator]:
    """Runs the batches, and gathers the inputs of `layers`."""
    calibrators = {layer: Calibrator(covariance=True) for layer in layers}

    def gather(layer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        inputs, *_ = *arguments, *keywords.values()
        if not inputs.isfinite().all():
            raise RequestError(f"the batches give {names[layer]} inputs that are not finite")
        calibrators[layer].update(inputs.detach().float().numpy())

    hooks = [layer.register_forward_pre_hook(gather, with_kwargs=True) for layer in layers]
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            for batch in batches:
                if isinstance(batch, Mapping):
                    model(**batch)
                else:
                    model(*(batch if isinstance(batch, (tuple, list)) else [batch]))
    finally:
        for hook in hooks:
            hook.remove()
        for module, is_training in modes.items():
            module.training = is_training
    return calibrators


def _in_passes(layers: list[Any]) -> Iterator[list[Any]]:
    """Runs of `layers` whose covariances fit the budget together."""
    room = _CALIBRATION_SHARE * _native.budget(None)
    run: list[Any] = []
    taken = 0
    for layer in layers:
        size = 4 * _matrix_of(layer).shape[1] ** 2
        if run and taken + size > room:
            yield run
            run, taken = [], 0
        run.append(layer)
        taken += size
    yield run


def _options_for(shape: tuple[int, ...], bits: float, seen: Calibrator | None) -> dict[str, Any]:
    """The most accurate way to quantize a layer in `bits` that the kernels are quick on."""
    outputs, features = shape
    if bits >= _INT8_BITS or outputs * features < _MIN_WEIGHTS:
        return {"format": "int8", "per": "axis:0", "activations": seen}
    if -features % 32 > _MAX_PADDING * features:
        return {"bits": bits, "activations": seen}
    bits = min(bits, _MAX_ROTATED_BITS)
    return {"format": "rotated", "per": "block:256", "bits": bits, "activations": seen}


def quantize_model(
    model: Model,
    bits: float = 4.5,
    batches: Iterable[Any] | None = None,
    skip: Iterable[str] = (),
    *,
    precision: str | None = "int8",
    **options: Any,
) -> Model:
    """Swaps a model's linear layers for `QuantizedLinear` ones, in place, and returns it.

    Args:
        bits: For each weight, scales included. Under 8 the format is mostly `rotated`. From 8 on it is
            `int8` with a scale for each output, which is the fastest. Tiny layers always are.
        batches: Inputs that are like the model's real ones: tensors, tuples of its arguments, or
            dictionaries of its keywords. The weights are then rounded for the least error in each
            layer's output, which takes some thousands of tokens.
        skip: Names of layers, or of modules, that stay as they are. They may have `*` and `?`.
        precision: `"int8"` rounds each layer's inputs to bytes, and `None` leaves them in floats.
        options: `format=` and other options of `einstream.Quantizer`, in place of `bits`.
    """
    patterns = [skip] if isinstance(skip, str) else list(skip)
    named = [pair for pair in model.named_modules(remove_duplicate=False) if _is_linear(pair[1])]
    if not named and any(isinstance(layer, QuantizedLinear) for layer in model.modules()):
        raise RequestError("the model is quantized already; start again from the one in floats")
    skipped = set()
    for pattern in patterns:
        # A name counts for all that is inside the module, and wherever that lies.
        inside = f"*.{pattern}.*"
        found = {layer for name, layer in named if fnmatch.fnmatchcase(f".{name}.", inside)}
        if not found:
            raise RequestError(f"skip has {pattern!r}, but no linear layer has such a name")
        skipped |= found
    names = {layer: name for name, layer in named if layer not in skipped}
    for layer, name in names.items():
        if layer.weight.device.type != "cpu":
            raise RequestError(f"{name} is on {layer.weight.device}; move the model to the CPU")
    if torch.is_tensor(batches) or isinstance(batches, Mapping):
        raise KindError("batches is a list of inputs; put a single one into a list")
    if options.get("format") and "per" not in options:
        by_format = {"int8": "axis:0", "uint8": "axis:0", "int4": "block:32", "uint4": "block:32"}
        options["per"] = by_format.get(options["format"])
    if options.get("format") in ("rotated", "mixed"):
        options["bits"] = bits

    inputs = [] if batches is None else list(batches)
    if batches is not None and not inputs:
        raise RequestError("batches is empty; give some inputs, or None to do without")
    for layers in _in_passes(list(names)):
        calibrators = _calibrate(model, layers, names, inputs) if inputs else {}
        replacements = {}
        for layer in layers:
            seen = calibrators.pop(layer, None)
            # An expert that no token reached has seen nothing.
            seen = seen if seen is not None and seen.count else None
            matrix = _matrix_of(layer).float().numpy()
            if options.get("format") or options.get("rtol"):
                chosen = {"activations": seen, **options}
            else:
                chosen = _options_for(matrix.shape, bits, seen) | options
            try:
                codes = einstream.quantize(matrix, **chosen)
            except RequestError as error:
                raise RequestError(f"{names[layer]}: {error}") from None
            replacements[layer] = QuantizedLinear._like(layer, codes, precision)
        model = _swap(model, replacements)
    return model


def save_model(model: Any, path: str | os.PathLike[str]) -> None:
    """Writes a model's `state_dict` to a safetensors file, whose matrices `einstream.open` reads."""
    from safetensors.torch import save_file

    # Tied weights are one piece of memory, which that library refuses.
    tensors = {name: value.contiguous().clone() for name, value in model.state_dict().items()}
    save_file(tensors, os.path.expanduser(path))


def load_model(
    model: Model, path: str | os.PathLike[str], *, precision: str | None = "int8"
) -> Model:
    """Loads what `save_model` or `einstream quantize` wrote into `model`, and returns it.

    Each linear layer whose weights are quantized in the file becomes a `QuantizedLinear`. Other
    quantized tensors, such as embeddings, are decoded.
    """
    from safetensors.torch import load_file

    if os.path.isdir(os.path.expanduser(path)):
        raise InputError(f"{os.fspath(path)} is a folder; give the .safetensors file in it")
    tensors = load_file(os.path.expanduser(path))
    present = model.state_dict(keep_vars=True)
    if any(value.device.type != "cpu" for value in present.values()):
        raise RequestError("the model must be on the CPU; for one on 'meta', call to_empty first")
    # A file may leave out a tensor that is tied to another. Floats serve it better than codes.
    by_exactness = sorted(
        present.keys() & tensors.keys(), key=lambda name: (tensors[name].is_floating_point(), name)
    )
    stored = {id(present[name]): tensors[name] for name in by_exactness}
    missing = [name for name, value in present.items() if id(value) not in stored]
    unknown = [name for name in tensors if name not in present]
    if missing or unknown:
        difference = f"lacks {missing[0]}" if missing else f"has {unknown[0]}, which that lacks"
        raise InputError(f"{os.fspath(path)} is for another model: it {difference}")
    tensors = {name: tensors.get(name, stored[id(value)]) for name, value in present.items()}

    replacements = {}
    for name, value in tensors.items():
        codes = _codes_in(value)
        owner_name, _, leaf = name.rpartition(".")
        owner: Any = model.get_submodule(owner_name)
        is_quantized = isinstance(owner, QuantizedLinear) and leaf == "weight"
        shape = tuple((value if codes is None else codes).shape)
        if not is_quantized and shape != present[name].shape:
            raise InputError(f"{name} is {shape} in {os.fspath(path)}, unlike the model's")
        if codes is None or is_quantized:
            continue
        if leaf != "weight" or not _is_linear(owner):
            tensors[name] = torch.from_numpy(codes.dequantize("float32"))
            continue
        codes = codes.T.load() if _is_transposed(owner) else codes
        replacements[owner] = QuantizedLinear._like(owner, codes, precision)
    model = _swap(model, replacements)
    model.load_state_dict(tensors)
    return model
