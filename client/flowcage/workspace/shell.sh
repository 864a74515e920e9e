# A long-lived shell inside the workspace, which runs the host's requests one at a time. POSIX sh only.
#
# Each command gets a tag: a huge, unique value of the resident-set limit, which Linux does not enforce. Unlike a
# process group or a variable, it stays with all that the command starts, through setsid, nohup and `env -i`.

export HOME=/workspace/home USER=flowcage LOGNAME=flowcage LANG="${LANG:-C.UTF-8}" GIT_TERMINAL_PROMPT=0
command_shell=$(command -v bash || command -v sh)

# serve MARK: a request is one line. Its answer ends with MARK and the status, on both streams.
serve() {
  mark=$1
  while IFS= read -r request; do
    # A line without the mark is leftover input of a command that was killed.
    case $request in "$mark "*) ;; *) exit ;; esac
    eval "${request#* }"
    status=$?
    printf '%s%03d' "$mark" "$status"
    printf '%s%03d' "$mark" "$status" >&2
  done
}

# with_input BYTES FUNCTION...: runs the function with exactly that many bytes of this shell's input.
with_input() {
  size=$1
  shift
  if [ "$size" = 0 ]; then
    ("$@") </dev/null
  else
    head -c "$size" | {
      ("$@")
      status=$?
      cat >/dev/null
      exit "$status"
    }
  fi
}

# run_command TAG PROCESSES FOLDER COMMAND NAME=VALUE...
run_command() {
  ulimit -c 0 && ulimit -m "$1" && { ulimit -u "$2" 2>/dev/null || ulimit -p "$2"; } || exit 126
  # When memory runs out, the kernel then takes the largest command, and none of these shells.
  { echo 1000 >/proc/self/oom_score_adj; } 2>/dev/null
  cd -- "$3" 2>/dev/null || { printf 'no such folder in the workspace: %s\n' "$3" >&2; exit 126; }
  command_text=$4
  shift 4
  for variable; do export "$variable"; done
  exec "$command_shell" -c "$command_text" "${command_shell##*/}"
}

# The rest uses only built-in commands, so it works when no process can be started.

# signal_tagged SIGNAL TAGS: signals the processes with those tags, and lists them in $found. Fails if there are none.
signal_tagged() {
  found=
  for process in /proc/[0-9]*; do
    while read -r _ name _ _ tag _; do
      [ "$name" = resident ] || continue
      case " $2 " in *" $tag "*) kill -s "$1" "${process#/proc/}" && found="$found ${process#/proc/}" ;; esac
      break
    done <"$process/limits"
  done 2>/dev/null
  [ -n "$found" ]
}

# kill_commands TAGS GROUP...: stops them all before killing, or a fork bomb would replace each killed process.
kill_commands() {
  tags=$1
  shift
  for group; do kill -s STOP -- "-$group"; done
  before=
  while signal_tagged STOP "$tags" && [ "$found" != "$before" ]; do before=$found; done
  for process in $found; do kill -s KILL "$process"; done
  for group; do kill -s KILL -- "-$group"; done
  return 0
} 2>/dev/null

has_processes() {
  wanted=$1
  set -- /proc/[0-9]*
  [ "$#" -ge "$wanted" ]
}
