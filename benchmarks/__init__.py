"""einstream beside its peers, in one run and on the same threads. Start it with `benchmarks/run`.

`harness` holds the method, and `cases` one module for each group of rows.
"""
