"""What runs on a node, inside a Slurm job, as the job's owner. Each import here delays every start."""
