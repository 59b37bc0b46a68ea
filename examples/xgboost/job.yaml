# Set workdir to this folder, and put a Python that has xgboost on the PATH.
name: boosting
framework: xgboost
workdir: ~/muster/examples/xgboost
command: python fit.py
time_limit: 10m
roles:
  master: {}
  worker: {replicas: 2}
