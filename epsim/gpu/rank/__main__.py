import sys
from pathlib import Path

from epsim.gpu.rank.program import main

main(Path(sys.argv[1]))
