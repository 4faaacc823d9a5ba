import sys

from fulltilt.cli import main

sys.exit(main())
