- name: Share the folders
  when: is_server
  block:
    - name: Make the folder in which Muster and its jobs meet
      ansible.builtin.file:
        {path: "{{ pool.state_folder }}", state: directory, owner: muster, group: muster, mode: "755"}

    - name: Make the folder for the list of exports
      ansible.builtin.file: {path: /etc/exports.d, state: directory, mode: "755"}

    - name: List the exports
      ansible.builtin.template: {src: exports.j2, dest: /etc/exports.d/muster.exports, mode: "644"}
      notify: Export the folders

    - name: Start the NFS server
      ansible.builtin.systemd: {name: nfs-server, state: started, enabled: true}

- ansible.builtin.meta: flush_handlers

- name: Mount the folders, and keep this machine's own in FOLDER.local
  ansible.builtin.shell:
    cmd: "{{ lookup('template', 'mount.sh.j2') }}"
  register: mounts
  changed_when: mounts.stdout | length > 0
  when: not is_server

# Otherwise systemd removes their shared memory and Podman's state at a logout, under a running job.
- name: Let the people linger
  ansible.builtin.command: loginctl enable-linger {{ people | reject('in', machine.lingering) | join(' ') }}
  when: people | reject('in', machine.lingering) | list | length > 0
