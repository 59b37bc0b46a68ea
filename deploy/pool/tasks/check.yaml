# Nothing here changes a machine.
- name: Check the inventory
  run_once: true
  vars:
    problems: >-
      {{ people | default(none) | inventory_problems(shared_folders | default([]))
         + ([] if ansible_play_hosts_all | length == groups.all | length
            else ['Run it without --limit. Each machine has to know of all the others.']) }}
  ansible.builtin.fail:
    msg: "{{ problems }}"
  when: problems | length > 0

- name: Look at the machines
  pool_survey:
    people: "{{ people | list }}"
    shared_folders: "{{ shared_folders | default([]) }}"
  register: survey

- name: Note their addresses
  ansible.builtin.set_fact:
    surveyed:
      name: "{{ inventory_hostname }}"
      address: "{{ address | default(none) }}"
      ansible_host: "{{ ansible_host | default(none) }}"
      survey: "{{ machine }}"

- name: Plan the pool
  run_once: true
  ansible.builtin.set_fact:
    pool: >-
      {{ groups.all | map('extract', hostvars, 'surveyed') | list
         | pool_plan(people, shared_folders | default([]), move_aside | default(false) | bool, with_podman) }}

- name: Check the machines
  run_once: true
  ansible.builtin.fail:
    msg: "{{ pool.problems + ['No machine was changed.'] }}"
  when: pool.problems | length > 0

- name: Say what each machine gives
  ansible.builtin.debug:
    msg: >-
      {{ node.hostname }} at {{ node.address }}: {{ node.cpus }} CPUs, {{ node.memory }} MiB,
      {{ node.gres or 'no GPU (it has no nvidia-smi)' }}

- name: Build Muster from this clone
  run_once: true
  delegate_to: localhost
  become: false
  vars: {ansible_become: false}
  ansible.builtin.shell:
    cmd: |
      set -e
      rm -rf dist/pool
      {{ ansible_playbook_python | quote }} -m pip wheel --quiet --no-deps --ignore-requires-python -w dist/pool .
      cp constraints.txt dist/pool
      cat dist/pool/* | cksum
    chdir: "{{ repository }}"
  register: build
  changed_when: false
  check_mode: false
