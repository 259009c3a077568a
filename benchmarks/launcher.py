"""Runs a command, then prints its seconds and its peak resident bytes on a last line.

A child inherits its parent's peak resident size, so the parent must be as small as this one.
"""

import os
import sys
import time


def main() -> int:
    start = time.perf_counter()
    child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ)
    _, status, usage = os.wait4(child, 0)
    seconds = time.perf_counter() - start
    print(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
    return os.waitstatus_to_exitcode(status)


if __name__ == "__main__":
    sys.exit(main())
