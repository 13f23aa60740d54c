import sys

from herder.cli.main import main

sys.exit(main())
