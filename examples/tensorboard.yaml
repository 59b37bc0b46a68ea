# TensorBoard beside a run, for as long as the run lasts. It has no password: see docs/interactive.md.
name: with-tensorboard
wait_for: [trainer]
roles:
  trainer:
    # In place of this, have your script write its summaries to $MUSTER_OUTPUT/runs.
    command: |
      python3 -c '
      import os, time
      from tensorboard.summary import Writer
      writer = Writer(os.environ["MUSTER_OUTPUT"] + "/runs")
      for step in range(600):
          writer.add_scalar("loss", 1 / (step + 1), step)
          writer.flush()
          time.sleep(1)'
  board:
    command: exec tensorboard --host 127.0.0.1 --port $MUSTER_PORT_TENSORBOARD --logdir "$MUSTER_OUTPUT"
    ports: [tensorboard]
