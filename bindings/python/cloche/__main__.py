"""The `cloche` command: becomes the executable that this package carries."""

import os
import sys
from pathlib import Path
from typing import NoReturn


def main() -> NoReturn:
    executable = Path(__file__).absolute().with_name("runtime") / "cloche"
    os.execv(executable, [str(executable), *sys.argv[1:]])


if __name__ == "__main__":
    main()
