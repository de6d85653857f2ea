"""Run a YAML experiment: python scripts/train.py configs/digits.yaml [KEY=VALUE ...]"""

import sys

from squnitary.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
