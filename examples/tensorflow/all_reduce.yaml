# Set workdir to this folder, and put a Python that has tensorflow on the PATH.
name: all-reduce
framework: tensorflow
workdir: ~/muster/examples/tensorflow
command: python all_reduce.py
time_limit: 10m
roles:
  worker: {replicas: 2}
wait_for: worker
