"""The `einstream` command."""

import signal
import sys

from einstream import _native


def main() -> None:
    """Runs the command, which handles Ctrl-C itself."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.main(["einstream", *sys.argv[1:]], sys.executable))


if __name__ == "__main__":
    main()
