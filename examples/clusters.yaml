# muster up --clusters examples/clusters.yaml
clusters:
  # This machine, with four GPUs declared, so that quotas can be tried without any.
  - name: lab
    submitter: local
    trust_users: true
    nodes:
      - {name: workstation, resources: {cpu: 16, memory: 64Gi, gpu: 4}, gpu_model: A100}
  - name: pretend
    submitter: simulated
    nodes:
      - {name: node, count: 4, resources: {cpu: 64, memory: 512Gi, gpu: 8}, gpu_model: H100}
