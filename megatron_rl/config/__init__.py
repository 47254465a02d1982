"""Config files and flags -> a typed, validated `Config`."""
