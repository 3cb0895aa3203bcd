"""`python -m jhooks` says which features work on the installed JAX and Flax."""

import sys

from jhooks._check.report import main

if __name__ == "__main__":
    sys.exit(main())
