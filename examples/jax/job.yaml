# Set workdir to this folder, and put a Python that has jax on the PATH.
name: data-parallel
framework: jax
workdir: ~/muster/examples/jax
command: python fit.py
time_limit: 10m
roles:
  worker: {replicas: 2}
