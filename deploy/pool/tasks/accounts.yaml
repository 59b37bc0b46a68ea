- name: Give the muster account the same numbers everywhere
  ansible.builtin.shell: |
    set -e
    id={{ pool.muster_id }}
    if getent passwd muster; then
        [ ! -d /var/lib/muster ] || chown -R -H --from="$(id -u muster)" $id:$id /var/lib/muster
        [ ! -d /etc/muster ] || find /etc/muster -user muster -exec chown $id {} +
        [ ! -d /etc/muster ] || find /etc/muster -group muster -exec chgrp $id {} +
        groupmod --gid $id muster
        usermod --uid $id muster
    else
        groupadd --force --gid $id muster
        useradd --system --uid $id --gid $id --home-dir /var/lib/muster --shell /usr/sbin/nologin muster
    fi
  when: machine.accounts.muster.uid | default(0) != pool.muster_id

- name: Add the people's groups
  ansible.builtin.group:
    name: "{{ pool.accounts[item].group }}"
    gid: "{{ pool.accounts[item].gid }}"
  loop: "{{ people | reject('in', machine.accounts) | list }}"

- name: Add the people's accounts
  ansible.builtin.user:
    name: "{{ item }}"
    uid: "{{ pool.accounts[item].uid }}"
    group: "{{ pool.accounts[item].group }}"
    home: "{{ pool.accounts[item].home }}"
    shell: /bin/bash
    create_home: "{{ is_server }}"
  loop: "{{ people | reject('in', machine.accounts) | list }}"

- name: Close the new homes to others
  ansible.builtin.file: {path: "{{ pool.accounts[item].home }}", mode: "700"}
  loop: "{{ people | reject('in', machine.accounts) | list }}"
  when: is_server

- name: Add the people's ssh keys
  become_user: "{{ item }}"
  ansible.builtin.shell:
    cmd: |
      set -e
      umask 077
      read -r key
      grep -qsF "$key" ~/.ssh/authorized_keys || { mkdir -p ~/.ssh; printf '\n%s\n' "$key" >>~/.ssh/authorized_keys; echo added; }
    stdin: "{{ people[item].ssh_key | trim }}"
  register: key
  changed_when: key.stdout == 'added'
  loop: "{{ people | list }}"
  when: is_server and 'ssh_key' in (people[item] or {})

- name: Add the group muster-users
  ansible.builtin.group: {name: muster-users, system: true}
  when: is_server and 'muster-users' not in machine.groups

- name: Let Muster act as the people, and let them use Slurm
  ansible.builtin.user: {name: "{{ item }}", groups: muster-users, append: true}
  loop: "{{ people | reject('in', machine.members) | list }}"
  when: is_server
  register: new_members

# Podman cannot keep them on NFS. The server's homes are on its own disk, so its people keep the images that they have.
- name: Keep images on the machine's own disk
  ansible.builtin.shell: |
    set -e
    file=/etc/containers/storage.conf
    [ -e $file ] || printf '%s\n' '[storage]' 'driver = "overlay"' 'runroot = "/run/containers/storage"' \
        'graphroot = "/var/lib/containers/storage"' | install -D -m 644 /dev/stdin $file
    grep -q '^rootless_storage_path' $file ||
        sed -i '/^\[storage\]/a rootless_storage_path = "/var/lib/muster-images/$USER"' $file
    install -d -m 755 /var/lib/muster-images
    getent passwd | awk -F: '$3 >= 1000 && $3 < 60000 {print $1, $4}' | while read -r name gid; do
        install -v -d -m 700 -o "$name" -g "$gid" "/var/lib/muster-images/$name"
    done
  register: images
  changed_when: images.stdout | length > 0
  when: with_podman and not is_server
