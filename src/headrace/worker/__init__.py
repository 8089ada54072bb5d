"""The worker process, which executes the jobs that its supervisor sends."""
