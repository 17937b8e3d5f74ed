"""The same as `fedjax-act run`. Try `python experiments/run.py --act=tanh`, or `--help`."""

import sys

from fedjax_act.cli.main import main

if __name__ == "__main__":
    main(["run", *sys.argv[1:]])
