# Two tasks that start together. It needs only a shell.
name: hello
command: echo "Hello from $MUSTER_ROLE-$MUSTER_INDEX. The gang is $MUSTER_HOSTS"; sleep 3
roles:
  worker:
    replicas: 2
    resources: {cpu: 100m, memory: 32Mi}
