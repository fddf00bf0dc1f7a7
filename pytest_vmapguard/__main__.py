import sys

from pytest_vmapguard.cli import main

sys.exit(main())
