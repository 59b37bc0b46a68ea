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

- name: Mount the folders
  when: not is_server
  block:
    - name: Keep this machine's own files in FOLDER.local
      ansible.builtin.command: mv --no-target-directory {{ item }} {{ item }}.local
      loop: "{{ node.in_the_way }}"

    # With automount, a machine may boot before the server. With lookupcache, a new file shows at once.
    - name: List the mounts
      ansible.builtin.blockinfile:
        path: /etc/fstab
        marker: "# {mark} Muster's pool"
        block: |
          {% for path in pool.exports %}
          {{ pool.nodes[server].address }}:{{ path }} {{ path }} nfs4 hard,nosuid,nodev,lookupcache=positive,nofail,x-systemd.automount 0 0
          {% endfor %}

    - name: Mount them
      ansible.builtin.shell: |
        set -e
        for path in {{ pool.exports | join(' ') }}; do
            findmnt --types autofs --mountpoint $path >/dev/null || new="$new $(systemd-escape --path --suffix=automount $path)"
        done
        [ -z "$new" ] || { systemctl daemon-reload; systemctl start $new; echo mounted; }
        for path in {{ pool.exports | join(' ') }}; do stat --file-system $path/ >/dev/null; done
      register: mounts
      changed_when: mounts.stdout == 'mounted'

# Otherwise systemd removes Podman's state at a logout, under a running container.
- name: Let the people linger
  ansible.builtin.command: loginctl enable-linger {{ people | reject('in', machine.lingering) | join(' ') }}
  when: with_podman and people | reject('in', machine.lingering) | list | length > 0
