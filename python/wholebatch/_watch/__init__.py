"""The leak finder. The extension counts and searches, and this package names what it finds."""

from .findings import Finding
from .watcher import watch

__all__ = ["Finding", "watch"]
