"""The ablation, the benchmark and the demo. Only the command line imports them."""
