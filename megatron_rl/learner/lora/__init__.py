"""Low-rank adapters on a frozen model: y = W x + scale x B A x, with PEFT's names and files."""
