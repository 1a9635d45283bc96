import sys

from tune_sr.cli.main import entry

sys.exit(entry())
