"""The links of the chain that `doctor` walks. Each is a function from a visit to a verdict."""
