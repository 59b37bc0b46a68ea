# It must start no job on a machine that is half upgraded. Running jobs go on.
- name: Stop Muster for the upgrade
  ansible.builtin.systemd: {name: muster, state: stopped}
  when:
    - is_server and machine.service | length > 0
    - machine.installed != build.stdout or installed | reject('in', ['', build.stdout]) | list | length > 0
  vars:
    installed: "{{ groups.all | map('extract', hostvars, ['survey', 'machine', 'installed']) }}"

- name: Install Muster
  when: machine.installed != build.stdout
  block:
    - name: Copy Muster
      ansible.builtin.copy: {src: "{{ item }}", dest: "/opt/muster/new/", mode: "644", directory_mode: "755"}
      with_fileglob: "{{ repository }}/dist/pool/*"

    # The version's number may be the same, and then pip has to be forced.
    - name: Install Muster in /opt/muster
      ansible.builtin.shell: |
        set -e
        umask 022
        cd /opt/muster
        [ -x bin/pip ] || /usr/bin/python3 -m venv .
        had=$(find bin -name muster)
        wheel=$(ls -t new/*.whl | head -n 1)
        bin/pip install --quiet --constraint new/constraints.txt "$wheel"
        [ -z "$had" ] || bin/pip install --quiet --force-reinstall --no-deps "$wheel"
        ln -sf /opt/muster/bin/muster /usr/local/bin/
        rm -r new
        echo {{ build.stdout | quote }} >installed
