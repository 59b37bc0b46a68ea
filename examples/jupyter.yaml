# The job's page has the address, and its log has the token that keeps colleagues out.
# `jupyter` has to be on the task's PATH. For that of your own environment:
#   muster run --gpu 1 --time 4h --port jupyter -- sh -c 'jupyter lab --no-browser --port $MUSTER_PORT_JUPYTER'
name: jupyter
command: >-
  exec jupyter lab --no-browser --allow-root --ip 127.0.0.1
  --port $MUSTER_PORT_JUPYTER --port-retries 0 --notebook-dir "$MUSTER_OUTPUT"
time_limit: 4h
roles:
  notebook:
    resources: {gpu: 1}
    ports: [jupyter]
