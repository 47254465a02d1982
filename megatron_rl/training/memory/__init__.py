"""The memory that a run needs on each rank: an estimate by arithmetic, and settings with which it would fit."""
