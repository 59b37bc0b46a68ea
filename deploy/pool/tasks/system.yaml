# First, so that it accepts no more jobs. Its data stays in /var/lib/muster.
- name: Stop a workstation's own Muster
  ansible.builtin.systemd: {name: muster, state: stopped, enabled: false}
  when: node.is_workstation

- name: Install the packages
  ansible.builtin.apt:
    name: >-
      {{ ['chrony', 'munge', 'nfs-common', 'python3-venv', 'slurm-client', 'slurmd', 'sudo']
         + (['nfs-kernel-server', 'slurmctld'] if is_server else [])
         + (['catatonit', 'crun', 'podman', 'uidmap'] if with_podman else []) }}
    install_recommends: false
    update_cache: true
    cache_valid_time: 3600
    lock_timeout: 600

# Gloo listens on the address of the machine's own name. Debian sets that to 127.0.1.1.
- name: Take the machine's name off loopback
  ansible.builtin.replace:
    path: /etc/hosts
    regexp: '^((?:127\.|::1\b)[^#\n]*?)(?:[ \t]+{{ node.hostname | regex_escape }}(?:\.\S+)?(?!\S))+'
    replace: '\1'

- name: Name the machines
  ansible.builtin.blockinfile:
    path: /etc/hosts
    marker: "# {mark} Muster's pool"
    # The first line for a name wins.
    insertbefore: BOF
    block: |
      {% for node in pool.nodes.values() %}
      {{ node.address }} {{ node.hostname }}
      {% endfor %}

- name: Keep the clocks with the server's
  ansible.builtin.template: {src: chrony.conf.j2, dest: /etc/chrony/conf.d/muster.conf, mode: "644"}
  notify: Restart chrony
