"""What `gpupca bench` and benchmarks/ share: the rows, the jobs, their peers and the timing."""
