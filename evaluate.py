"""The same as `tabular evaluate`."""

import sys

from tabular.cli import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
