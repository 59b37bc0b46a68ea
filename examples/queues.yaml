# muster apply -f examples/queues.yaml
queues:
  - name: default
    max: {gpu: 2}
  - name: research
    guaranteed: {gpu: 4}
    max: {gpu: 8, memory: 256Gi}
    user_max: {gpu: 4}
    admins: ["@leads"]
    queues:
      - {name: vision, guaranteed: {gpu: 2}, max: {gpu: 4}, submitters: ["@vision"]}
      - {name: language, weight: 2, max_jobs: 10, default_time_limit: 12h}
