# Set workdir to this folder, and put a Python that has mxnet on the PATH.
name: dist-sync
framework: mxnet
workdir: ~/muster/examples/mxnet
command: python fit.py
time_limit: 10m
roles:
  worker: {replicas: 2}
  server: {}
