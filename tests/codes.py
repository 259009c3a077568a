"""The quantized formats, and decoders of their stored layout that follow the documentation."""

import json
import re

import numpy as np

from references import ROOT

INTEGER_FORMATS = ["int4", "uint4", "int8", "uint8", "int16", "uint16"]
BITS = {name: int(name.split("int")[1]) for name in INTEGER_FORMATS} | {
    "binary": 1,
    "nf4": 4,
    "fp8_e4m3": 8,
    "fp8_e5m2": 8,
    "mxfp4": 4,
    "log8": 8,
    "log4": 4,
}
FORMATS = [*BITS, "mixed", "rotated"]


def relative_error(got, exact):
    """In the Frobenius norm, also where the squares would overflow."""
    got, exact = np.asarray(got).astype("float64"), np.asarray(exact).astype("float64")
    size = np.abs(exact).max(initial=0)
    if size == 0:
        return float(np.abs(got).max(initial=0))
    return np.linalg.norm((got - exact) / size) / np.linalg.norm(exact / size)


def split(raw):
    """The header of a stored tensor, and the bytes after it."""
    assert raw[:8].tobytes() == b"\x89ESQUANT"
    end = 16 + int.from_bytes(raw[8:16].tobytes(), "little")
    return json.loads(raw[16:end].tobytes()), raw[end:]


def joined(header, rest):
    """The inverse of `split`."""
    text = json.dumps(header).encode()
    text += b" " * (-(16 + len(text)) % 64)
    start = b"\x89ESQUANT" + len(text).to_bytes(8, "little") + text
    return np.frombuffer(start + rest.tobytes(), np.uint8)


def decode(raw):
    """The values of a stored tensor, without einstream."""
    header, rest = split(raw)
    if header["format"] not in ("mixed", "rotated"):
        page = (ROOT / "docs" / "quantization.md").read_text(encoding="utf-8")
        names = {"json": json, "np": np}
        exec(re.search(r"```python\n(def decode.*?)```", page, re.DOTALL)[1], names)  # noqa: S102
        return names["decode"](raw)

    def part(key):
        return rest[header[key][0] :][: header[key][1]]

    flags = np.unpackbits(part("codes"), bitorder="little")
    if header["format"] == "mixed":
        values = _mixed(flags, part("widths").tolist(), header["columns"])
    else:
        values = _rotated(flags.reshape(header["rows"], -1), header)
    scales = part("scales").view(header["scale_type"]).astype(float) * 2.0 ** header["exponent"]
    rows, columns, order = header["rows"], header["columns"], header["order"]
    scales = scales.reshape(rows, -1).repeat(header["block"], 1)
    values = values.reshape(rows, -1)[:, :columns] * scales[:, :columns]
    if header.get("kept"):
        values = values.reshape(-1, header["shape"][order[-1]])
        floats = part("kept_values").view(_kept_type(header))
        values[:, header["kept"]] = floats.reshape(len(values), -1)
    return values.reshape([header["shape"][axis] for axis in order]).transpose(np.argsort(order))


def _kept_type(header):
    return "<f8" if header["dtype"] == "float64" else "<f4"


def _mixed(flags, widths, columns):
    rows, start = [], 0
    for width in widths:
        codes = flags[start:][: columns * width].reshape(columns, width) @ 2 ** np.arange(width)
        rows.append((codes ^ 2 ** (width - 1)) - 2 ** (width - 1))
        start += -(-columns * width // 8) * 8
    return np.array(rows)


def _rotated(rows, header):
    columns, blocks = header["columns"], []
    for start in range(0, columns, 256):
        length = min(256, -(-(columns - start) // 32) * 32) if header.get("trimmed") else 256
        rate = header["rate"]
        widths = rate // 16 + (np.arange(length) < rate % 16 * length // 256 * 16)
        flags, rows = np.split(rows, [widths.sum()], axis=1)
        blocks.append(_rotated_block(flags, widths, np.reshape(header["levels"], (-1, 2))))
    return np.hstack(blocks)


def _rotated_block(flags, b, pairs):
    at = np.arange(len(b))
    codes = np.stack(
        [flags[:, end - n : end] @ 2 ** np.arange(n) for n, end in zip(b, np.cumsum(b))], axis=1
    )
    t = [np.pad(codes & 1, ((0, 0), (back, 0)))[:, : len(b)] for back in range(4)]
    j = 4 * (codes >> 1) + 2 * (t[0] ^ t[1] ^ t[3]) + t[2]
    u = (2 * j + 1) / 2.0 ** (b + 1) - 1
    p, q = pairs[np.minimum(b, 12) - 1].T
    side = len(b) & -len(b)
    hadamard = (-1.0) ** np.bitwise_count(at[:side, None] & at[:side]) / side**0.5
    signs = (-1.0) ** np.bitwise_count(at & (at >> 4))
    levels = p * u / np.sqrt(1 - q * u**2)
    return (levels.reshape(-1, side) @ hadamard).reshape(levels.shape) * signs
