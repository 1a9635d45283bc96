import sys

from tune_sr.cli import main

sys.exit(main())
