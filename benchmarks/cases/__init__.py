"""One module a case. Each has `run(settings)`, which yields its rows as they finish."""

NAMES = (
    "disk",
    "benzene",
    "gemm",
    "tccg",
    "shapes",
    "fused",
    "networks",
    "outofcore",
    "sparse",
    "rechunk",
    "cluster",
    "weights",
    "integer",
    "onednn",
    "devices",
    "gpu",
    "scaling",
    "growth",
    "gpt2",
    "accuracy",
)
