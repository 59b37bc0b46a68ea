# Makes one pool of the inventory's machines. See docs/pool.md.
- name: Muster's pool
  hosts: all
  become: true
  gather_facts: false
  any_errors_fatal: true
  force_handlers: true
  vars:
    ansible_pipelining: true
    ansible_python_interpreter: /usr/bin/python3
    # The admin's home may be on NFS, where root cannot read.
    ansible_remote_tmp: /tmp
    repository: "{{ playbook_dir }}/../.."
    server: "{{ groups.all[0] }}"
    is_server: "{{ inventory_hostname == server }}"
    node: "{{ pool.nodes[inventory_hostname] }}"
    machine: "{{ survey.machine }}"
    with_podman: "{{ podman | default(true) | bool }}"
  tasks:
    - ansible.builtin.import_tasks: tasks/check.yaml
    - ansible.builtin.import_tasks: tasks/system.yaml
    - ansible.builtin.import_tasks: tasks/accounts.yaml
    - ansible.builtin.import_tasks: tasks/folders.yaml
    - ansible.builtin.import_tasks: tasks/install.yaml
    - ansible.builtin.import_tasks: tasks/slurm.yaml
    - ansible.builtin.import_tasks: tasks/server.yaml
      when: is_server
  handlers:
    - name: Restart chrony
      ansible.builtin.systemd: {name: chrony, state: restarted}
    - name: Export the folders
      ansible.builtin.command: exportfs -ra
    - name: Restart munge
      ansible.builtin.systemd: {name: munge, state: restarted}
    # Jobs outlive both daemons.
    - name: Restart slurmctld
      listen: Restart Slurm
      ansible.builtin.systemd: {name: slurmctld, state: restarted, daemon_reload: true}
      when: is_server
    - name: Restart slurmd
      listen: Restart Slurm
      ansible.builtin.systemd: {name: slurmd, state: restarted, daemon_reload: true}
    - name: Restart Muster
      ansible.builtin.systemd: {name: muster, state: restarted, daemon_reload: true}
