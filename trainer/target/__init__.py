"""The frozen target model: loading it, reading its hidden states, and decoding with it."""
