"""Coverage-guided fuzzing of the parsers that Herder has of its own. See docs/fuzzing.md."""

from pathlib import Path

RESULTS = Path("build/fuzz")
