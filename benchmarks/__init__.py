"""Speed and memory beside a peer. Run each as `python -m benchmarks.NAME`."""
