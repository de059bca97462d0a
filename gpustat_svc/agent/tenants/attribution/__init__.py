"""Who each GPU process belongs to: its user, pod or Slurm job, and parent processes."""
