- name: Install the sudo rule
  ansible.builtin.copy:
    src: "{{ repository }}/deploy/workstation/sudoers"
    dest: /etc/sudoers.d/muster
    mode: "440"
    validate: visudo --check --file %s

- name: Install the service
  ansible.builtin.copy:
    src: "{{ repository }}/deploy/workstation/muster.service"
    dest: /etc/systemd/system/muster.service
    mode: "644"
    backup: true
  notify: Restart Muster

- name: Make /etc/muster
  ansible.builtin.file: {path: /etc/muster, state: directory, mode: "755"}

- name: List the pool as Muster's cluster
  ansible.builtin.copy:
    content: "{{ pool.clusters | to_nice_yaml(indent=2, sort_keys=false) }}"
    dest: /etc/muster/clusters.yaml
    group: muster
    mode: "640"
    backup: true
  when: pool.clusters is mapping
  notify: Restart Muster

- ansible.builtin.meta: flush_handlers

- name: Start Muster
  ansible.builtin.systemd: {name: muster, state: started, enabled: true}

- name: List Muster's users
  become_user: muster
  ansible.builtin.command: /opt/muster/bin/muster user list --json
  register: users
  changed_when: false

# Nobody needs the link that it prints: `muster link` makes one.
- name: Add the people to Muster, and sign in their CLI
  vars:
    user: "{{ users.stdout | from_json | selectattr('unix', 'eq', item) | first | default({}) }}"
    admin: "{{ (people[item] or {}).admin | default(false) }}"
  become_user: muster
  ansible.builtin.shell: >-
    /opt/muster/bin/muster user add {{ user.username | default(item) | quote }} --unix {{ item }}
    {{ '--admin' if admin else '' }} >/dev/null
  loop: "{{ people | list }}"
  when: >-
    user | length == 0
    or user.is_active and (item not in machine.signed_in or admin and not user.is_admin)

# It sends a small job to each node.
- name: Check the pool with muster doctor
  become_user: muster
  ansible.builtin.command: /opt/muster/bin/muster doctor
  register: doctor
  until: doctor.rc == 0
  retries: 4
  delay: 5
  changed_when: false
