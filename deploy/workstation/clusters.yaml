# For /etc/muster. Muster finds this machine's GPUs by itself.
clusters:
  - name: workstation
    submitter: local
    run_as: owner
