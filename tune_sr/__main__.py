import sys

from tune_sr.cli import entry

sys.exit(entry())
