"""The same as `tabular train`."""

import sys

from tabular.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
