"""What the operators should give, in float64 on the CPU. Nothing here imports csakit."""
