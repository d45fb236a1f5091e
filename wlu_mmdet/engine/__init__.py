"""What runs models inside MMEngine: runner, hooks, metrics, inference, and workarounds."""
