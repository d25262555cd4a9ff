from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
RELEASED = REPOSITORY_ROOT / "tests/released"
