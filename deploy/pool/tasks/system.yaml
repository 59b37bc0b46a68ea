- name: Install the packages
  vars:
    wanted: >-
      {{ ['chrony', 'munge', 'nfs-common', 'python3-venv', 'slurm-client', 'slurmd', 'sudo']
         + (['nfs-kernel-server', 'slurmctld'] if is_server else [])
         + (['catatonit', 'crun', 'podman', 'uidmap'] if with_podman else []) }}
    missing: "{{ wanted | reject('in', machine.packages) | list }}"
  ansible.builtin.apt: {name: "{{ missing }}", install_recommends: false, update_cache: true, lock_timeout: 600}
  when: missing | length > 0

- name: End a workstation's own Muster
  when: node.is_workstation or machine.service | length > 0 and machine.accounts.muster.uid != pool.muster_id
  block:
    - name: Look for jobs that have come meanwhile
      pool_survey: {people: [], shared_folders: []}
      register: later

    - name: Check that none has
      ansible.builtin.fail:
        msg: Job {{ later.machine.unfinished_local_jobs[0] }} has just been submitted. Run this again once it has ended.
      when: later.machine.unfinished_local_jobs | length > 0

    - name: Turn it off. Its data stays in /var/lib/muster
      ansible.builtin.systemd: {name: muster, state: stopped, enabled: false}

# Gloo listens on the address of the machine's own name. Debian sets that to 127.0.1.1.
- name: Take the machine's name off loopback
  ansible.builtin.replace:
    path: /etc/hosts
    regexp: '^((?:127\.|::1\b)[^#\n]*?)(?:[ \t]+{{ node.hostname | regex_escape }}(?:\.\S+)?(?!\S))+'
    replace: '\1'
  # It signs with the address that the name had when it started. Slurm takes no job from one without a name.
  notify: Restart munge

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
  notify: Restart munge

- name: Keep the clocks with the server's
  ansible.builtin.template: {src: chrony.conf.j2, dest: /etc/chrony/conf.d/muster.conf, mode: "644"}
  notify: Restart chrony
