"""The events, under the path by which rules of other packages may import them too."""

from vmapguard_lint.events import *  # noqa: F403
