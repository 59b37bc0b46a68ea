# In this folder: muster apply -f pipeline.yaml --upload .
name: train
command: python3 train.py
sweep:
  grid: {LR: [0.001, 0.01, 0.1]}
  max_parallel: 2
roles: {worker: {}}
---
name: pick
after: [train]
command: python3 best.py
roles: {worker: {}}
