"""The `slurm` submitter: it runs tasks on a partition of a Slurm cluster, in Slurm jobs of their owners."""
