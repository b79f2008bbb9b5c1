instruction: {from: instruction.md}
accounts: [ann]
user: ann
allowed_domains: [closed.invalid]
limits: {vcpus: 1, disk_mib: 64, max_processes: 99, step_timeout: 300, episode_timeout: 900}
services:
  who: {command: "id -un >/tmp/who; sleep 999", health: "test -s /tmp/who", user: ann, timeout: 300}
tests: {from: tests}
artifacts: [/app/out]
verify_image: minimal
verify: |
  test "$(cat out)" = "$(cat /tests/expected)" || not='not '
  printf '1..2\nok 1 - kept\n%sok 2 - mended\n' "$not" >$REWARD_FILE
fail_to_pass: [mended]
pass_to_pass: [kept]
dense: true
time_penalty: 1e-9
solution: id -un | cat - /tmp/who | tee out; test -w /home/ann || echo read-only
