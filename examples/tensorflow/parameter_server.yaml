# Set workdir to this folder, and put a Python that has tensorflow on the PATH.
name: parameter-server
framework: tensorflow
workdir: ~/muster/examples/tensorflow
command: python parameter_server.py
time_limit: 10m
roles:
  chief: {}
  worker: {replicas: 2}
  ps: {}
