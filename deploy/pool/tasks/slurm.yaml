- name: Read the server's key
  run_once: true
  ansible.builtin.slurp: {src: /etc/munge/munge.key}
  register: munge_key
  no_log: true

# Through a pipe, since Ansible's copy would treat the key as text.
- name: Give every machine the key
  ansible.builtin.shell:
    cmd: |
      set -e
      umask 077
      cd /etc/munge
      base64 --decode >new.key
      chown munge: new.key
      if cmp -s new.key munge.key; then rm new.key; exit; fi
      mv new.key munge.key
      # Not by a handler: if that did not run, the next run would find the key in place and restart nothing.
      systemctl restart munge
      echo new
    stdin: "{{ munge_key.content }}"
  register: key
  changed_when: key.stdout == 'new'
  when: not is_server
  no_log: true

- name: Have the GPUs' device files made before slurmd starts
  ansible.builtin.copy:
    dest: /etc/systemd/system/slurmd.service.d/
    src: muster.conf
    mode: "644"
    directory_mode: "755"
  notify: Restart Slurm

- name: Configure Slurm
  ansible.builtin.template: {src: "{{ item }}.j2", dest: "/etc/slurm/{{ item }}", mode: "644"}
  loop: [cgroup.conf, gres.conf, slurm.conf]
  notify: Restart Slurm

- name: Have slurmctld read the group's members again
  ansible.builtin.debug: {msg: There are new people.}
  when: new_members is changed
  changed_when: true
  notify: Restart slurmctld

- ansible.builtin.meta: flush_handlers

- name: Start Slurm
  ansible.builtin.systemd: {name: "{{ item }}", state: started, enabled: true}
  loop: "{{ ['slurmctld', 'slurmd'] if is_server else ['slurmd'] }}"

- name: Wait for every machine to join
  run_once: true
  ansible.builtin.command: sinfo --noheader --Node --partition muster --format "%N %T %E"
  register: joined
  until: joined.rc == 0 and joined.stdout is not search('(?m)^[^ ]+ (unknown|inval|down|[a-z]+[*])')
  retries: 30
  delay: 3
  changed_when: false

# Slurm drains a node that has less than its line says, and does not undo that when the line is put right.
- name: Resume the machines whose hardware had changed
  run_once: true
  ansible.builtin.command: scontrol update State=RESUME NodeName={{ drained | join(',') }}
  vars:
    pattern: '(?m)^(\S+) drain\w* (?:Low |gres/)'
    drained: "{{ joined.stdout | regex_findall(pattern) }}"
  when: drained | length > 0
