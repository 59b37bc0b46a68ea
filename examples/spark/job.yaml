# Set workdir to this folder, and put Java and a Python that has pyspark on the PATH.
name: devices
framework: spark
workdir: ~/muster/examples/spark
spark:
  application: devices.py
args: [100000]
time_limit: 10m
roles:
  driver:
    resources: {cpu: 1, memory: 512Mi}
  executor:
    resources: {cpu: 2, memory: 512Mi, gpu: 2}
