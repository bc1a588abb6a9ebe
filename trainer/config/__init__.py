"""Settings, from flags, recipes and torchrun's environment."""
