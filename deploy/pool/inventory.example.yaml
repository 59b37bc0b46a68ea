# See docs/pool.md.
all:
  hosts:
    # The first is the server. It runs jobs too.
    box1: {ansible_host: 10.0.0.11}
    box2: {ansible_host: 10.0.0.12}
    box3: {ansible_host: 10.0.0.13}
  vars:
    people:
      ada: {admin: true}
      bob: {ssh_key: ssh-ed25519 AAAA... bob@laptop}
