import sys

from rp2_utils.cli.main import main

sys.exit(main())
