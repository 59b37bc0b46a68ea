# muster apply -f examples/queues.yaml
queues:
  - name: default
    max: {gpu: 2}
  - name: research
    max: {gpu: 8, memory: 256Gi}
    user_max: {gpu: 4}
    admins: ["@leads"]
    queues:
      - {name: vision, max: {gpu: 4}, submitters: ["@vision"]}
      - {name: language, max_jobs: 10}
