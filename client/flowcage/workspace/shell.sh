# A long-lived shell inside the workspace, which runs the host's requests one at a time. POSIX sh only.
#
# Each command gets a tag: a huge, unique value of the resident-set limit, which Linux does not enforce. Unlike a
# process group or a variable, it stays with all that the command starts, through setsid, nohup and `env -i`.

# The host has set $view, $folder, $HOME, $journal_folder, $repository and $source; see layout.py.
# The editor accepts each text as it is, so that a merge or a rebase does not wait for a person.
export HOME USER=flowcage LOGNAME=flowcage LANG="${LANG:-C.UTF-8}" EDITOR=true GIT_TERMINAL_PROMPT=0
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

# with_all_input FUNCTION...: the function reads this shell's own input, so the shell serves nothing after it.
with_all_input() { ("$@"); }

# run_command TAG PROCESSES FILE_BLOCKS FOLDER COMMAND NAME=VALUE...
run_command() {
  ulimit -c 0 && ulimit -m "$1" && { ulimit -u "$2" 2>/dev/null || ulimit -p "$2"; } || exit 126
  # It fails only where the limit is lower already.
  ulimit -f "$3" 2>/dev/null
  # When memory runs out, the kernel then takes the largest command, and none of these shells.
  { echo 1000 >/proc/self/oom_score_adj; } 2>/dev/null
  # Opened anew, since a program such as Node makes its pipes non-blocking, and this shell's must not stay so.
  [ -p /proc/self/fd/1 ] && [ -w /proc/self/fd/1 ] && command exec >/proc/self/fd/1
  [ -p /proc/self/fd/2 ] && [ -w /proc/self/fd/2 ] && command exec 2>/proc/self/fd/2
  cd -- "$4" 2>/dev/null || { printf 'no such folder in the workspace: %s\n' "$4" >&2; exit 126; }
  command_text=$5
  shift 5
  for variable; do export "$variable"; done
  exec "$command_shell" -c "$command_text" "${command_shell##*/}"
}

# read_file PATH BYTES
read_file() {
  [ -e "$1" ] || exit 2
  [ -f "$1" ] || exit 21
  head -c "$2" -- "$1"
}

# write_file PATH, with its content as input. Prints the real path of its folder.
# A draft is written first, so that a write that is cut off leaves the old file intact.
write_file() {
  [ -d "$1" ] && exit 21
  draft=$journal_folder/draft-$view-$$
  mkdir -p -- "${1%/*}/" && cat >"$draft" && cat "$draft" >"$1" && cd -P -- "${1%/*}/" && pwd -P
  status=$?
  rm -f "$draft"
  exit "$((status > 0))"
}

# existing FOLDER PATH...: prints the first of the paths that is in that folder.
existing() {
  cd -- "$1" 2>/dev/null || exit 0
  shift
  for path; do [ ! -e "$path" ] || { printf %s "$path" && exit; }; done
}

# copy_project FOLDER: copies all of it but its repository into the checkout.
copy_project() {
  for path in "$1"/* "$1"/.[!.]* "$1"/..?*; do
    [ "$path" = "$1/.git" ] || { [ ! -e "$path" ] && [ ! -L "$path" ]; } || cp -a -- "$path" "$folder/" || exit
  done
}

# A parked disk has a token, which says that nothing has run on it since its run's last snapshot.
put_token() { echo "$1" >"$journal_folder/token"; }
take_token() { cat "$journal_folder/token" && rm "$journal_folder/token"; }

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

# The memory that the view's processes have to themselves.
used_kb() {
  total=0
  for process in /proc/[0-9]*; do
    while read -r name size _; do
      case $name in RssAnon:) total=$((total + size)) ;; RssShmem:) total=$((total + size)) && break ;; esac
    done <"$process/status"
  done 2>/dev/null
  echo "$total"
}

has_processes() {
  wanted=$1
  set -- /proc/[0-9]*
  [ "$#" -ge "$wanted" ]
}
