# The containers see this folder as /etc/muster. After a change, run `docker compose run --rm init`.
clusters:
  - name: pretend
    submitter: simulated
    nodes:
      - {name: node, count: 4, resources: {cpu: 64, memory: 512Gi, gpu: 8}, gpu_model: H100}
  # - {name: prod, submitter: kubernetes, kubeconfig: /etc/muster/kubeconfig, namespace: muster-jobs}
