# Set workdir to this folder, and name a Python that has torch.
name: train
framework: pytorch
workdir: ~/muster/examples/pytorch
command: python train.py
env: {STEPS: 200}
time_limit: 10m
roles:
  worker:
    replicas: 2
    resources: {cpu: 1, memory: 1Gi}
