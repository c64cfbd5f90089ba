"""What `gpupca bench` and benchmarks/ share: the rows, the contenders and the timing."""
